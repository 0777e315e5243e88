import json
import os
import re
import shutil
import subprocess

import pytest

from tests.servers import ROOT

FAKE_DOCKER = """#!/bin/sh
echo "$PWD: $*" >>"$CALLS"
case $* in
info*) echo "$RUNTIMES"; [ -n "$RUNTIMES" ] ;;
image*) exit 1 ;;
run*) [ -z "$REFUSAL" ] || { echo "$REFUSAL" >&2; exit 125; } ;;
build*) echo "$BASE" >built-from ;;
"compose config") [ -z "$COMPOSE" ] || exec $COMPOSE config ;;
compose*" up "*)
    echo "$BASE" >started-from
    all=$*; all=${all#compose}
    [ -z "$COMPOSE" ] || exec $COMPOSE ${all%% up *} config --format json >started.json ;;
esac
"""
FAKE_DPKG_QUERY = '#!/bin/sh\n[ -n "$L4T" ] && echo "$L4T-20240424200557"\n'
# As Docker 28 reports it on JetPack 6.2.
NO_RAW_TABLE = (
    "failed to create endpoint on network bridge: Unable to enable DIRECT ACCESS FILTERING - DROP rule:  (iptables "
    "failed: iptables --wait -t raw -A PREROUTING -d 172.17.0.2 ! -i docker0 -j DROP: iptables v1.8.7 (legacy): can't "
    "initialize iptables table `raw': Table does not exist (do you need to insmod?)"
)
COMPOSE = shutil.which("docker-compose")
needs_compose = pytest.mark.skipif(not COMPOSE, reason="needs docker-compose, though no engine")


@pytest.fixture
def deploy(tmp_path):
    folder = tmp_path / "my déploy"
    folder.mkdir()
    for name in ("up.sh", "Dockerfile", "compose.yaml", "compose.host-network.yaml"):
        shutil.copy(ROOT / "deploy" / name, folder)
    for name, script in (("docker", FAKE_DOCKER), ("dpkg-query", FAKE_DPKG_QUERY)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    return folder


def up(deploy, runtimes='{"nvidia":{},"runc":{}}', **more):
    """With `COMPOSE`, the real Compose works out what would have been started."""
    variables = {"PATH": f"{deploy.parent}:{os.environ['PATH']}", "CALLS": deploy / "calls", "RUNTIMES": runtimes}
    return subprocess.run([deploy / "up.sh"], env=variables | more, capture_output=True, text=True)


def up_with(deploy, settings, **more):
    (deploy / ".env").write_text(f"ABREAST_API_KEY=secret\nRENDER_GID=104\n{settings}\n")
    return up(deploy, COMPOSE=COMPOSE, **more)


def started(deploy):
    return json.loads((deploy / "started.json").read_text())["services"]


def test_up_makes_a_private_key_once(deploy):
    printed = up(deploy)
    assert printed.returncode == 0, printed.stderr
    written = (deploy / ".env").read_text()
    key = re.fullmatch(r"ABREAST_API_KEY=([0-9a-f]{48})\nRENDER_GID=\d+\n", written)[1]
    assert key not in printed.stdout
    assert (deploy / ".env").stat().st_mode & 0o077 == 0
    assert f"{deploy}: compose up --build --detach" in (deploy / "calls").read_text()
    up(deploy)
    assert (deploy / ".env").read_text() == written


@pytest.mark.parametrize(("runtimes", "remedy"), [('{"runc":{}}', "nvidia-ctk"), ("", "sudo")])
def test_up_says_what_docker_lacks_before_building(deploy, runtimes, remedy):
    printed = up(deploy, runtimes)
    assert printed.returncode == 1
    assert remedy in printed.stderr
    assert "compose up" not in (deploy / "calls").read_text()


@needs_compose
def test_up_keeps_the_bridge_where_it_works(deploy):
    printed = up_with(deploy, "")
    assert (printed.returncode, "host's network" in printed.stdout) == (0, False), printed.stderr
    server = started(deploy)["server"]
    assert ("network_mode" in server, server["ports"][0]["published"]) == (False, "8000")


@needs_compose
@pytest.mark.parametrize(
    ("publish", "address", "port"),
    [
        ("", "0.0.0.0", 8000),
        ("9000", "0.0.0.0", 9000),
        ('"127.0.0.1:9001"', "127.0.0.1", 9001),
        ("[::1]:9002", "::1", 9002),
    ],
)
def test_without_a_bridge_the_server_listens_where_it_would_have_been_published(deploy, publish, address, port):
    printed = up_with(deploy, f"ABREAST_PUBLISH={publish}\nABREAST_CONFIG=/models/a.toml", REFUSAL=NO_RAW_TABLE)
    assert printed.returncode == 0, printed.stderr
    assert f"host's network: the server listens on {address}, port {port}" in printed.stdout
    assert "secret" not in printed.stdout + printed.stderr
    assert "build --network host" in (deploy / "calls").read_text()
    services = started(deploy)
    server = services["server"]
    assert (server["network_mode"], server.get("ports")) == ("host", None)
    assert server["command"] == ["serve", "/models/a.toml", "--host", address, "--port", str(port)]
    assert f"--tag {server['image']} " in (deploy / "calls").read_text()
    assert (server["cap_drop"], services["counters"]["network_mode"]) == (["ALL"], "none")
    *_, image_check = re.findall(r'"(import http[^"]*)"', (deploy / "Dockerfile").read_text())
    assert server["healthcheck"]["test"][-1] == image_check.replace("'127.0.0.1', 8000", f"'{address}', {port}")


@needs_compose
def test_without_a_bridge_the_users_override_still_counts(deploy):
    (deploy / "compose.override.yaml").write_text("services: {server: {environment: {MINE: kept}}}")
    up_with(deploy, "", REFUSAL=NO_RAW_TABLE).check_returncode()
    assert started(deploy)["server"]["environment"]["MINE"] == "kept"


@needs_compose
@pytest.mark.parametrize("publish", ["80", "127.0.0.1:", "9000-9002"])
def test_without_a_bridge_a_port_that_only_docker_could_give_is_refused(deploy, publish):
    printed = up_with(deploy, f"ABREAST_PUBLISH={publish}", REFUSAL=NO_RAW_TABLE)
    assert printed.returncode == 1
    assert "Set ABREAST_PUBLISH" in printed.stderr and "JetPack 6.2.1" in printed.stderr
    assert not list(deploy.glob("*-from"))


def test_another_fault_of_docker_is_not_taken_for_the_missing_table(deploy):
    printed = up(deploy, REFUSAL="no space left on device")
    assert (printed.returncode, list(deploy.glob("*-from"))) == (1, [])
    assert "no space left on device" in printed.stderr


@needs_compose
@pytest.mark.parametrize(
    ("l4t", "settings", "base"),
    [
        ("36.3.0", "", "/l4t-jetpack:r36.3.0"),
        ("36.4.3", "", "/l4t-jetpack:r36.4.0"),
        ("36.3.0", "BASE=mine:1", "mine:1"),
    ],
)
def test_the_base_image_follows_the_release_unless_it_is_set(deploy, l4t, settings, base):
    up_with(deploy, settings, L4T=l4t).check_returncode()
    assert started(deploy)["server"]["build"]["args"]["BASE"].endswith(base)
    up_with(deploy, settings, L4T=l4t, REFUSAL=NO_RAW_TABLE).check_returncode()
    assert (deploy / "built-from").read_text().strip().endswith(base)


@pytest.mark.parametrize("arguments", [[], ["gpu", "folder"], ["cpu", "folder", "--all"]])
def test_install_explains_its_arguments(tmp_path, arguments):
    printed = subprocess.run([ROOT / "deploy" / "install.sh", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (printed.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "For example" in printed.stderr
