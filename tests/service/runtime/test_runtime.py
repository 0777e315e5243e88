import pytest

from tests.scenes import PICTURE, assert_found_the_scene, shapes_table
from tests.servers import run_abreast, serving


@pytest.mark.slow
def test_a_profile_is_picked_up_and_is_stale_once_the_models_change(tmp_path):
    env, config = {"ABREAST_HOME": tmp_path}, shapes_table("a", "cpu")
    (tmp_path / "abreast.toml").write_text(config)
    run_abreast("profile", tmp_path / "abreast.toml", "--seconds", 1, env=env).check_returncode()
    with serving(config=config, env=env) as server:
        assert server.http.get("/v1/contention").json()["profile"] == {"state": "current", "reason": None}
        assert "goes by the profile" in server.log
        assert "will be refused" not in server.log
        assert_found_the_scene(server.infer("a", PICTURE))
    with serving(config=config + shapes_table("hasty", "cpu:0", deadline_ms=0.01), env=env) as server:
        assert server.http.get("/v1/contention").json()["profile"]["state"] == "stale"
        assert "is stale" in server.log
        assert "hasty takes about" in server.log
