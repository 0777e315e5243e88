import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer.main
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from service.cli.main import app
from service.config.schema import Config
from service.config.toml_files import read_toml
from tests.servers import ROOT

DEPLOY = ROOT / "deploy"
KUBERNETES = [each for path in DEPLOY.glob("kubernetes/*.yaml") for each in yaml.safe_load_all(path.read_text())]
BY_KIND = {document["kind"]: document for document in KUBERNETES}
POD = BY_KIND["DaemonSet"]["spec"]["template"]


def parsed(arguments):
    """As the real command line reads them; raises on an unknown command or flag."""
    name, *rest = arguments
    return typer.main.get_command(app).commands[name].make_context(name, rest).params


@pytest.fixture(scope="module")
def compose():
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            arguments = [*command, "--file", DEPLOY / "compose.yaml", "--env-file", os.devnull]
            return lambda *more, **variables: subprocess.run(
                [*arguments, *more, "config", "--format", "json"],
                env={"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", "/"), **variables},
                capture_output=True,
                text=True,
            )
    pytest.skip("needs Docker Compose, though no engine")


@pytest.mark.parametrize("config", ["", "/models/abreast.toml"])
def test_compose_validates_and_runs_real_commands(compose, config):
    checked = compose(ABREAST_API_KEY="key", RENDER_GID="104", ABREAST_CONFIG=config)
    assert (checked.returncode, checked.stderr) == (0, "")
    services = json.loads(checked.stdout)["services"]
    server, counters = services["server"], services["counters"]
    options = parsed(server["command"])
    assert (str(options["config"] or ""), options["port"]) == (config, server["ports"][0]["target"])
    assert str(parsed(counters["command"])["out"]) == server["environment"]["ABREAST_COUNTERS"]
    assert server["runtime"] == "nvidia"


def test_the_override_for_cameras_adds_to_the_server(compose):
    checked = compose("--file", DEPLOY / "compose.cameras.yaml", ABREAST_API_KEY="key", RENDER_GID="104")
    assert (checked.returncode, checked.stderr) == (0, "")
    server = json.loads(checked.stdout)["services"]["server"]
    assert {"/models", "/tmp/argus_socket"} <= {volume["target"] for volume in server["volumes"]}
    assert "/dev/video0" in str(server["devices"])


def test_compose_does_not_start_without_a_key(compose):
    checked = compose(RENDER_GID="104")
    assert checked.returncode != 0
    assert "deploy/up.sh" in checked.stderr


@pytest.mark.parametrize("version", ["1.28", "1.34"])
def test_kubernetes_manifests_fit_their_schemas(version):
    validator = pytest.importorskip("kubernetes_validate")
    for document in KUBERNETES:
        validator.validate(document, version, strict=True)
    with pytest.raises(validator.ValidationError):
        validator.validate({**BY_KIND["Service"], "spec": {"selecter": {}}}, version, strict=True)


def test_the_parts_of_the_daemon_set_agree(tmp_path):
    server, counters = POD["spec"]["containers"]
    variables = {entry["name"]: entry["value"] for entry in server["env"]}
    assert parsed(server["args"])["port"] == server["ports"][0]["containerPort"]
    assert str(parsed(counters["args"])["out"]) == variables["ABREAST_COUNTERS"]
    assert BY_KIND["Service"]["spec"]["selector"] == POD["metadata"]["labels"]
    assert POD["spec"]["runtimeClassName"] == BY_KIND["RuntimeClass"]["metadata"]["name"]
    containers = [server, counters, *POD["spec"]["initContainers"]]
    mounted = {mount["name"] for container in containers for mount in container["volumeMounts"]}
    assert mounted == {volume["name"] for volume in POD["spec"]["volumes"]}
    assert f"--uid {server['securityContext']['runAsUser']} " in (DEPLOY / "Dockerfile").read_text()
    (tmp_path / "abreast.toml").write_text(BY_KIND["ConfigMap"]["data"]["abreast.toml"])
    assert read_toml(tmp_path / "abreast.toml", Config).server.log_format == "json"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_verifies_the_units(tmp_path):
    for unit in DEPLOY.glob("systemd/*.service"):  # the program must exist
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/abreast/bin/abreast", "/bin/sh"))
    units = list(tmp_path.iterdir())
    (tmp_path / "abreast.service.d").mkdir()
    shutil.copy(DEPLOY / "systemd" / "csi.conf", tmp_path / "abreast.service.d")
    checked = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    assert "abreast" not in checked.stderr  # an unknown key is only a warning


def test_the_units_run_real_commands():
    server, counters = ((DEPLOY / f"systemd/{name}.service").read_text() for name in ("abreast", "abreast-counters"))
    serve, relay = (shlex.split(re.search(r"ExecStart=\S+ (.*)", unit)[1]) for unit in (server, counters))
    assert parsed(serve)["host"] == "0.0.0.0"
    assert f"ABREAST_COUNTERS={parsed(relay)['out']} " in server


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.cpu"])
def test_an_image_serves_where_its_health_check_looks(name):
    text = (DEPLOY / name).read_text().replace("\\\n", "")
    check, command = (json.loads(line) for line in re.findall(r"CMD (\[.*\])", text))
    compile(check[2], name, "exec")
    assert f"'127.0.0.1', {parsed(command)['port']}" in check[2]
    assert "\nUSER abreast\n" in text.rpartition("\nFROM")[2]


def test_the_locks_hold_every_dependency():

    toml = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    needed = [
        *project["project"]["dependencies"],
        *extras["gpu"],
        *extras["eval"],
        *project["build-system"]["requires"],
    ]
    text = "".join(path.read_text() for path in DEPLOY.glob("lock/*.txt"))
    locked = dict(re.findall(r"^(\S+)==(\S+) \\\n +--hash=sha256:", text, re.MULTILINE))
    for requirement in map(Requirement, needed):
        version = locked.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement} is not locked. Run deploy/lock/update.sh"
    assert "://" not in text  # so any index serves
