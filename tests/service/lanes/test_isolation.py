"""One request's trouble stays its own, and a fault of the server is reported as one. Real processes throughout."""

import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from tests.scenes import PICTURE, assert_error, assert_found_the_scene, distinct_pictures, encoded, shapes_table
from tests.servers import eventually, serving

RUN_MS = 150
LARGE = encoded(np.zeros((2000, 2000), np.uint8))  # a few kB, and 30.5 MB of the budget


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("isolation")


@pytest.fixture(scope="module")
def shared_server(folder):
    (folder / "faults").touch()
    env = {
        "ABREAST_HOME": folder,
        "STANDIN_DLA_FAULTS": folder / "faults",
        "STANDIN_DLA_REPLAY_MS": RUN_MS,
        "STANDIN_DLA_RECORDINGS": folder / "recordings",
    }
    config = "[limits]\nmax_held_mb = 100\n" + shapes_table("both", "dla") + shapes_table("bulk", "dla:0")
    config += shapes_table("camera", "dla:1", priority=1)
    one_decoder = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    with serving(config=config, jetson=True, env=env, prefix=one_decoder) as server:
        assert_found_the_scene(server.infer("bulk", PICTURE))
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared_server, folder):
    eventually(lambda: all(is_idle(lane) for lane in shared_server.lanes().values()))
    yield shared_server
    (folder / "faults").write_text("")


def is_idle(lane):
    return lane["state"] == "ready" and not lane["queue_depth"]


def send(server, model, body, missing=0):
    connection = socket.create_connection(server.address, timeout=60)
    connection.sendall(
        b"POST /v1/models/%b/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (model, len(body) + missing)
    )
    connection.sendall(body)
    return connection


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def restarted(server, device, before):
    eventually(lambda: (lane := server.lanes()[device])["state"] == "ready" and lane["pid"] != before["pid"])
    return server.lanes()[device]


def test_images_that_only_wait_do_not_count_as_decoded(server):
    refused = server.counts("bulk")["refusals"].get("memory")
    with ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(send(server, b"bulk", LARGE))
        eventually(lambda: server.lanes()["dla:0"]["queue_depth"] >= 20)
        assert_found_the_scene(server.infer("camera", PICTURE))
    assert server.counts("bulk")["refusals"].get("memory") == refused


def test_lower_priority_gives_its_memory_to_higher(server):
    with ExitStack() as stack:
        uploads = [stack.enter_context(send(server, b"bulk", bytes(30 << 20), missing=1)) for _ in range(3)]
        eventually(lambda: server.infer("bulk", LARGE).json().get("code") == "memory")
        assert server.infer("camera", LARGE).status_code == 200
        assert b"higher priority" in uploads[-1].recv(4096)


def test_higher_priority_does_not_wait_for_a_decoder(server):
    slow = encoded(np.zeros((3400, 3400, 4), np.uint8), compress_level=1)
    with ThreadPoolExecutor(1) as pool:
        lower = pool.submit(server.infer, "bulk", slow)
        eventually(lambda: server.lanes()["dla:0"]["queue_depth"] == 1)
        higher = server.infer("bulk", PICTURE, priority=1).json()["timing_ms"]
        assert higher["queue"] < lower.result().json()["timing_ms"]["preprocess"] / 2


def test_a_hung_core_does_not_stop_the_healthy_one(server, folder):
    before = server.lanes()["dla:0"]
    (folder / "faults").write_text("0 hang once\n")
    with ThreadPoolExecutor(3) as pool:
        stuck = [pool.submit(server.infer, "bulk", PICTURE, priority=1, deadline_ms=5 * RUN_MS) for _ in range(3)]
        time.sleep(6 * RUN_MS / 1000)
        served = [server.infer("both", PICTURE, deadline_ms=10 * RUN_MS).json() for _ in range(3)]
        assert server.lanes()["dla:0"]["pid"] == before["pid"]
        assert [reply.get("device") for reply in served] == ["dla:1"] * 3
        assert 200 not in [reply.result().status_code for reply in stuck]
    restarted(server, "dla:0", before)


def test_a_stall_does_not_shorten_the_watchdogs_limit(server, folder):
    before = server.lanes()["dla:1"]
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(server.infer, "camera", PICTURE) for _ in range(3)]
        eventually(lambda: any(reply.done() for reply in replies))
        with frozen(before["pid"]):
            time.sleep(2.5 * RUN_MS / 1000)
        assert [reply.result().status_code for reply in replies] == [200] * 3
    (folder / "faults").write_text("1 hang once\n")
    assert_error(server.infer("camera", PICTURE), 503, "lane_down")
    limit_s = float(restarted(server, "dla:1", before)["last_error"].split("within ")[1].split()[0])
    assert limit_s >= 0.95 * 20 * RUN_MS / 1000


def test_a_job_that_the_driver_had_queued_is_not_tried_on_the_replica(server, folder):
    before = server.lanes()["dla:0"]
    (folder / "faults").write_text("0 hang once\n")
    with ThreadPoolExecutor(6) as pool:
        with frozen(before["pid"]), frozen(server.lanes()["dla:1"]["pid"]):  # so that each finds a queue
            replies = [pool.submit(server.infer, "both", PICTURE) for _ in range(6)]
            eventually(lambda: sum(lane["queue_depth"] for lane in server.lanes().values()) == 6)
            assert server.lanes()["dla:0"]["queue_depth"] >= 2
        eventually(lambda: sum(reply.done() for reply in replies) >= 2)
        os.kill(before["pid"], signal.SIGABRT)
        assert sorted(reply.result().status_code for reply in replies) == [200] * 4 + [503] * 2
    restarted(server, "dla:0", before)


def test_the_buffer_of_a_client_that_left_is_not_given_away_under_its_lane(server):
    other, pid = distinct_pictures(1)[0], server.lanes()["dla:0"]["pid"]
    abandoned = server.counts("bulk")["abandoned"]
    (memory,) = {
        path.resolve().name: path
        for path in Path(f"/proc/{pid}/fd").iterdir()
        if "abreast-requests" in str(path.resolve())
    }.values()
    marked = PICTURE + b"still mine"
    with frozen(pid):
        with send(server, b"bulk", marked):
            eventually(lambda: server.lanes()["dla:0"]["queue_depth"] == 1)
        eventually(lambda: server.counts("bulk")["abandoned"] > abandoned)
        assert_error(server.infer("camera", bytes(len(marked))), 415, "unsupported_image")
        assert memory.read_bytes().count(marked) == 1
    assert server.infer("bulk", other).status_code == 200


def test_a_damaged_build_is_made_again(server, folder):
    before = server.lanes()["dla:0"]
    (loadable,) = folder.glob("store/dla/*/loadable.bin")
    loadable.write_bytes(b"damaged")
    os.kill(before["pid"], signal.SIGKILL)
    restarted(server, "dla:0", before)
    assert_found_the_scene(server.infer("bulk", PICTURE))
    assert "built again" in server.log


@pytest.fixture(scope="module")
def cramped(folder):
    """With few open files, and a classifier that fails on a bright image."""
    graph = """<ir_version: 8, opset_import: ["": 13]> g (float[1,3,8,8] x) => (float[1,2] y)
        <float[3,2] table = {1, 0, 0, 1, 1, 1}, float gain = {2}, int64[1] one = {1}> {
            mean = ReduceMean<keepdims = 0>(x)
            scaled = Mul(mean, gain)
            index = Cast<to = 7>(scaled)
            row = Reshape(index, one)
            y = Gather(table, row)
        }"""
    onnx.save(onnx.parser.parse_model(graph), folder / "fragile.onnx")
    config = shapes_table("shapes", "cpu:0") + shapes_table("fragile", "cpu:0", path=str(folder / "fragile.onnx"))
    with serving(config=config, prefix=["prlimit", "--nofile=64"]) as server:
        yield server


def test_a_failure_of_the_model_is_the_servers(cramped):
    assert cramped.infer("fragile", encoded(np.full((8, 8), 120, np.uint8))).status_code == 200
    assert_error(cramped.infer("fragile", encoded(np.full((8, 8), 255, np.uint8))), 500, "failed")
    assert (cramped.counts("fragile")["failed"], cramped.counts("fragile")["dropped"]) == (1, 0)
    assert "fragile could not process a request" in cramped.log


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_a_lane_short_of_memory_does_not_blame_the_image(cramped, file_format):
    assert cramped.infer("shapes", encoded(np.zeros((8, 8), np.uint8), file_format)).status_code == 200
    pid, logged = cramped.lanes()["cpu:0"]["pid"], len(cramped.log)
    mapped = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.prlimit(pid, resource.RLIMIT_AS, (mapped + (20 << 20), resource.RLIM_INFINITY))
    reply = cramped.infer("shapes", encoded(np.zeros((6000, 6000), np.uint8), file_format))
    resource.prlimit(pid, resource.RLIMIT_AS, before)
    assert_error(reply, 503, "out_of_memory")
    assert "ran out of memory" in cramped.log[logged:]


def test_with_few_open_files_and_idle_connections_probes_answer_and_lanes_restart(cramped):
    assert "Only 64 files may be open" in cramped.log
    before = cramped.lanes()["cpu:0"]
    with ExitStack() as stack:
        for _ in range(80):
            stack.enter_context(socket.create_connection(cramped.address))
            cramped.http.get("/v2/health/live")  # so that each is accepted before the next
        for probe in (b"live", b"ready"):
            with socket.create_connection(cramped.address, timeout=60) as connection:
                connection.sendall(b"GET /v2/health/%b HTTP/1.1\r\n\r\n" % probe)
                assert connection.recv(12) == b"HTTP/1.1 200"
        os.kill(before["pid"], signal.SIGKILL)
        restarted(cramped, "cpu:0", before)
