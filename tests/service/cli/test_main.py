import io
import json
import os
import signal
import sys

import pytest
from typer.testing import CliRunner

from engines.core.errors import AbreastError
from service.cli.main import app, main
from service.config.home import abreast_home
from service.models.defaults.embedded import SHAPES_MODEL
from service.models.profiles import load_profile
from tests.servers import run_abreast
from tests.service.tools.report.examples import pair

PROFILE = ["profile", "--model", f"a={SHAPES_MODEL}@cpu"]


@pytest.fixture(autouse=True)
def unwritable_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("ABREAST_HOME", "file/home")


def error_of(*arguments):
    error = CliRunner().invoke(app, list(map(str, arguments))).exception
    assert isinstance(error, AbreastError)
    return str(error)


@pytest.mark.parametrize("command", app.registered_commands, ids=lambda command: command.name)
def test_each_help_has_an_example_on_one_line(command):
    example = " ".join(command.callback.__doc__.partition("Example: ")[2].split("\n\n")[0].split())
    assert f"abreast {command.name}" in example
    assert example in CliRunner().invoke(app, [command.name, "-h"]).stdout


def test_the_list_of_commands_cuts_no_sentence_short():
    assert "..." not in CliRunner().invoke(app, ["--help"]).stdout.partition("Commands:")[2]


def test_a_name_that_the_locale_cannot_spell_is_escaped(tmp_path, monkeypatch):
    scenario = '[models."人"]\ndevice = "gpu"\nrun_ms = 1\narrivals = { per_second = 1 }'
    (tmp_path / "s.toml").write_text(scenario, encoding="utf-8")
    monkeypatch.setattr("service.cli.main.configure_logging", lambda: None)
    monkeypatch.setattr(sys, "argv", ["abreast", "simulate", "s.toml"])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="latin-1", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main()
    assert b"\\u4eba" in sys.stdout.buffer.getvalue()


def test_onnx_runtimes_telemetry_is_off(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("service.cli.main.configure_logging", lambda: None)
    monkeypatch.setattr("service.cli.main.app", lambda: sys.exit(os.environ["ORT_DISABLE_TELEMETRY"]))
    with pytest.raises(SystemExit, match="1"):
        main()


def test_a_home_under_an_unknown_user_is_a_plain_path(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_HOME", "~no-such-user/home")
    assert abreast_home() == tmp_path / "~no-such-user/home"


def test_a_reports_output_is_checked_before_its_work():
    assert "Cannot write file/r.html" in error_of("report", "missing.json", "-o", "file/r.html")


def test_a_profile_that_would_be_lost_is_not_measured():
    assert "or give -o a file" in error_of(*PROFILE)


def test_a_profile_needs_no_writable_home_for_a_copy(tmp_path, monkeypatch):
    measured = pair()
    monkeypatch.setattr("service.models.placement.place", lambda config: [])
    monkeypatch.setattr("service.tools.profiler.profile_run.profile_placements", lambda *_: measured)
    run = CliRunner().invoke(app, [*PROFILE, "-o", "p.json"])
    assert run.exit_code == 0 and "only once you copy it there" in run.output
    written = load_profile(tmp_path / "p.json")
    assert written.model_copy(update={"origin": None}) == measured
    assert written.origin.arguments == PROFILE[1:]


def test_pruning_keeps_the_plan_and_the_build_of_the_models_that_are_given(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_HOME", str(tmp_path))
    (unused := tmp_path / "store" / "cpu" / ("0" * 24)).mkdir(parents=True)
    run = CliRunner().invoke(app, ["build", *PROFILE[1:], "--prune", "--json"])
    assert json.loads(run.stdout)["pruned"]["removed"] == [str(unused)]
    assert sorted(path.parts[-3] for path in tmp_path.glob("store/*/*/plan.json")) == ["cpu", "plans"]


def test_faulty_labels_show_before_a_build(tmp_path):
    (tmp_path / "labels.txt").write_text("1 cat\n2 dog")
    (tmp_path / "a.toml").write_text(f"[models.a]\npath = '{SHAPES_MODEL}'\nlabels = 'labels.txt'", encoding="utf-8")
    assert "none has the number 0" in error_of("build", "a.toml")


def test_ctrl_c_during_the_imports_gives_no_traceback(tmp_path):
    (tmp_path / "typer.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    run = run_abreast("--version", env={"PYTHONPATH": tmp_path}, preexec_fn=heed_ctrl_c)
    assert (run.returncode, run.stderr) == (130, "")


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs start with it ignored
