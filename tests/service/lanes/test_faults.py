"""Lanes that die, hang and fail, and a server that is told to stop: real processes on the stand-ins."""

import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.scenes import PICTURE, assert_error, assert_found_the_scene, distinct_pictures, shapes_table
from tests.servers import descendants, eventually, is_running, serving

OTHER_PICTURE = distinct_pictures(1)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture
def inject(folder):
    def inject(line):
        with (folder / "faults").open("a") as faults:
            print(line, file=faults)

    yield inject
    (folder / "faults").write_text("")


@contextmanager
def replaying(folder, config):
    """Each job takes 40 ms, so that work can be caught waiting. Recordings make a restart cheap."""
    (folder / "faults").touch()
    env = {
        "STANDIN_DLA_FAULTS": folder / "faults",
        "STANDIN_DLA_REPLAY_MS": 40,
        "STANDIN_DLA_RECORDINGS": folder / "recordings",
    }
    with serving(config="[server]\ndevice_timeout_s = 4\n" + config, jetson=True, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def shared_server(folder):
    config = shapes_table("both", "dla") + shapes_table("first", "dla:0") + shapes_table("second", "dla:1")
    with replaying(folder, config) as server:
        assert_found_the_scene(server.infer("first", PICTURE))
        assert server.infer("first", OTHER_PICTURE).status_code == 200
        yield server


@pytest.fixture
def server(shared_server):
    eventually(lambda: all(lane["state"] == "ready" for lane in shared_server.lanes().values()))
    return shared_server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(40) as pool:
        yield pool


def queue_up(server, pool, model, device, count=20):
    futures = [pool.submit(server.infer, model, PICTURE) for _ in range(count)]
    eventually(lambda: server.lanes()[device]["queue_depth"] >= 4, what="a queue")
    return futures


def send_without_waiting(server, model, count):
    head = f"POST /v1/models/{model}/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(PICTURE)}\r\n\r\n"
    connections = [socket.create_connection(server.address) for _ in range(count)]
    for connection in connections:
        connection.sendall(head.encode() + PICTURE)
    return connections


def wait_for_restart(server, device, before):
    eventually(lambda: (lane := server.lanes()[device])["state"] == "ready" and lane["pid"] != before["pid"])
    after = server.lanes()[device]
    assert after["restarts"] > before["restarts"]
    assert not is_running(before["pid"])
    return after


def assert_answered_or_told(replies):
    for reply in replies:
        if reply.status_code == 200:
            assert_found_the_scene(reply)
        else:
            assert_error(reply, 503, "lane_down")
            assert "retry-after" in reply.headers


def test_a_killed_lane_ends_its_requests_and_comes_back(server, pool):
    before = server.lanes()
    futures = queue_up(server, pool, "second", "dla:1")
    os.kill(before["dla:1"]["pid"], signal.SIGKILL)
    replies = [future.result() for future in futures]
    assert_answered_or_told(replies)
    assert any(reply.status_code == 503 for reply in replies)
    assert_found_the_scene(server.infer("first", PICTURE))
    assert "signal 9" in wait_for_restart(server, "dla:1", before["dla:1"])["last_error"]
    assert_found_the_scene(server.infer("second", PICTURE))
    assert server.lanes()["dla:0"]["pid"] == before["dla:0"]["pid"]


@pytest.mark.parametrize(("fault", "word"), [("hardware", "cudlaGetLastError"), ("submit", "cudlaSubmitTask")])
def test_a_device_error_never_returns_the_last_frames_output(server, inject, fault, word):
    before = server.lanes()["dla:0"]
    assert server.infer("first", OTHER_PICTURE).status_code == 200
    inject(f"0 {fault} once")
    assert_error(server.infer("first", PICTURE), 503, "lane_down", "dla:0")
    assert word in wait_for_restart(server, "dla:0", before)["last_error"]
    assert_found_the_scene(server.infer("first", PICTURE))


def test_a_hung_lane_is_replaced_and_its_waiting_work_moves_to_the_replica(server, inject, pool):
    before = server.lanes()["dla:1"]
    inject("1 hang once")
    hung = pool.submit(server.infer, "second", PICTURE)
    eventually(lambda: server.lanes()["dla:1"]["queue_depth"] == 1)
    doomed = pool.submit(server.infer, "second", PICTURE, deadline_ms=1000)
    futures = [pool.submit(server.infer, "both", PICTURE) for _ in range(20)]
    assert_found_the_scene(server.infer("first", PICTURE))
    assert doomed.result().status_code in (429, 504)
    assert not hung.done(), "a deadline does not wait for the hang to be noticed"
    assert_error(hung.result(), 503, "lane_down")
    for future in futures:
        assert_found_the_scene(future.result())
    assert "did not leave the device" in wait_for_restart(server, "dla:1", before)["last_error"]


def test_a_lane_may_die_holding_jobs_whose_clients_have_left(server, inject, pool):
    before, abandoned = server.lanes()["dla:1"], server.counts("second")["abandoned"]
    inject("1 hang once")
    leavers = send_without_waiting(server, "second", 3)
    eventually(lambda: server.lanes()["dla:1"]["queue_depth"] == 3)
    staying = pool.submit(server.infer, "second", PICTURE)
    eventually(lambda: server.lanes()["dla:1"]["queue_depth"] == 4)
    for connection in leavers:
        connection.close()
    eventually(lambda: server.counts("second")["abandoned"] == abandoned + 3)
    assert_error(staying.result(), 503, "lane_down")
    assert wait_for_restart(server, "dla:1", before)["queue_depth"] == 0
    assert "Traceback" not in server.log


def test_the_log_says_where_a_lane_was_when_it_crashed(server):
    before, earlier = server.lanes()["dla:1"], len(server.log)
    resource.prlimit(before["pid"], resource.RLIMIT_CORE, (0, 0))
    os.kill(before["pid"], signal.SIGSEGV)
    assert "signal 11" in wait_for_restart(server, "dla:1", before)["last_error"]
    assert 'service/lanes/watchdog.py", line' in server.log[earlier:]


def test_a_frozen_lane_is_replaced(server):
    before = server.lanes()["dla:1"]
    os.kill(before["pid"], signal.SIGSTOP)
    assert_error(server.infer("second", PICTURE), 503, "lane_down")
    assert "stopped answering" in wait_for_restart(server, "dla:1", before)["last_error"]


def test_an_image_that_crashed_a_lane_is_not_tried_on_the_next(server, inject):
    before = server.lanes()
    inject("* abort always")
    assert_error(server.infer("both", PICTURE), 503, "lane_down")
    assert sum(lane["pid"] == before[device]["pid"] for device, lane in server.lanes().items()) == 1


def test_a_lane_that_keeps_dying_backs_off_and_readiness_tells(server, inject, folder):
    before, logged = server.lanes()["dla:0"], len(server.log)
    inject("0 cudlaCreateDevice always")
    os.kill(before["pid"], signal.SIGKILL)
    eventually(lambda: server.log[logged:].count("Trying again in") >= 2)
    delays = [float(line.split()[-2]) for line in server.log[logged:].splitlines() if "Trying again in" in line]
    assert delays[1] == 2 * delays[0] > 0
    assert_error(server.http.get("/v2/health/ready"), 503, "lane_down", "dla:0")
    assert_error(server.infer("first", PICTURE), 503, "lane_down")
    assert [server.http.get(f"/v2/models/{name}/ready").status_code for name in ("first", "both")] == [503, 200]
    assert server.http.get("/v2/health/live").status_code == 200
    assert server.infer("both", PICTURE).json()["device"] == "dla:1"
    (folder / "faults").write_text("")
    wait_for_restart(server, "dla:0", before)
    assert server.http.get("/v2/health/ready").json() == {"ready": True, "lanes_down": []}


def test_work_whose_client_has_left_is_dropped_before_it_runs(server, pool):
    before = server.counts("second")
    connections = send_without_waiting(server, "second", 200)  # eight seconds of work
    eventually(lambda: server.lanes()["dla:1"]["queue_depth"] >= 100)
    for connection in connections:
        connection.close()
    eventually(lambda: server.counts("second")["abandoned"] - before["abandoned"] >= 50)
    eventually(lambda: server.counts("second")["offered"] - before["offered"] == 200)
    assert server.lanes()["dla:1"]["queue_depth"] < 10
    assert_found_the_scene(server.infer("second", PICTURE))


def test_higher_priority_overtakes_a_queue(server, pool):
    queued = [pool.submit(server.infer, "first", PICTURE) for _ in range(39)]
    eventually(lambda: server.lanes()["dla:0"]["queue_depth"] >= 25)
    assert_found_the_scene(server.infer("first", PICTURE, priority=1))
    assert not all(future.done() for future in queued)


def test_sigterm_to_the_whole_group_finishes_admitted_work_and_exits_0(folder, pool):
    with replaying(folder, shapes_table("first", "dla:0")) as server:
        futures = [pool.submit(server.infer, "first", PICTURE) for _ in range(30)]
        eventually(lambda: server.counts("first")["offered"] + server.lanes()["dla:0"]["queue_depth"] >= 30)
        lane = server.lanes()["dla:0"]
        assert lane["queue_depth"] > 0
        os.kill(lane["pid"], signal.SIGTERM)  # as systemd does
        assert server.stop() == 0
        for future in futures:
            assert_found_the_scene(future.result())


def test_a_stop_waits_for_no_stalled_upload_and_a_second_signal_for_nothing(folder):
    with (
        replaying(folder, shapes_table("first", "dla:0")) as server,
        socket.create_connection(server.address, timeout=60) as stalled,
        stalled.makefile("rb") as replies,
    ):
        stalled.sendall(b"POST /v1/models/first/infer HTTP/1.1\r\nContent-Length: 9\r\n\r\n1")
        waiting = send_without_waiting(server, "first", 250)  # ten seconds of work
        eventually(lambda: server.counts("first")["offered"] + server.lanes()["dla:0"]["queue_depth"] >= 250)
        server.process.terminate()
        assert b'"code":"stopping"' in replies.read()
        assert server.stop() == 0
        endings = []
        for connection in waiting:
            with connection, connection.makefile("rb") as file:
                endings.append(file.read())
        assert all(b'"detections"' in ending or b'"code":"stopping"' in ending for ending in endings)
        assert b'"code":"stopping"' in b"".join(endings)
        assert "Traceback" not in server.log


def test_nothing_is_left_after_sigkill_of_the_front(folder, pool):
    with replaying(folder, shapes_table("first", "dla:0") + shapes_table("other", "gpu")) as server:
        queue_up(server, pool, "first", "dla:0")
        family = descendants(server.process.pid)
        assert {lane["pid"] for lane in server.lanes().values()} <= set(family)
        for pid in (server.process.pid, *family):  # with none named, none can outlive them
            assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()
        server.process.kill()
        eventually(lambda: not any(map(is_running, family)))
