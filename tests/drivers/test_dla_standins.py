"""The stand-ins for cuDLA and NvSci must catch what they claim to, or the tests above them prove nothing."""

import os
import subprocess
import time
from contextlib import ExitStack
from ctypes import c_bool, c_uint32, c_uint64, c_void_p
from dataclasses import replace

import numpy as np
import pytest

from engines.core.errors import DeviceUnavailable
from engines.dla import cudla, nvsci
from engines.dla.descriptors import Descriptor
from engines.dla.engine import DlaEngine
from engines.dla.library import DriverError
from tests.engines.dla.jetson import AS_JETSON, Board, on_jetson
from tests.engines.dla.loadables import doubler, fill, is_right, multiplier, runs_right, spec
from tests.engines.dla.observed import ObservedEngine
from tests.engines.dla.test_descriptors import IMAGE, IMAGE_SPEC, PLANAR, PLANAR_SPEC


def refuses(board, complaint, call, *arguments):
    with pytest.raises(DriverError):
        call(*arguments)
    (line,) = board.take_report()
    assert line.startswith(f"misuse: {call.__name__}: ") and complaint in line, line


@on_jetson
def test_descriptors_are_those_of_a_real_board(board):
    with ObservedEngine(multiplier(board.folder, [IMAGE_SPEC], [PLANAR_SPEC], "int8")) as engine:
        described = engine.describe()
    for real, (row,) in ((IMAGE, described["inputs"]), (PLANAR, described["outputs"])):
        del row["tensor"]
        assert Descriptor(**row) == replace(real, strides=(*real.strides, 0, 0, 0, 0))


@on_jetson
def test_padding_is_poisoned_in_outputs_and_checked_in_inputs(board):
    with DlaEngine(doubler(board.folder)) as engine:
        slot = engine.slots[0]
        assert runs_right(engine)
        assert np.isnan(slot.outputs["y"].blocks[..., 3:]).all()
        slot.inputs["x"].blocks[0, 0, 4, 6, 3] = 1
        engine.run(slot)
    assert board.take_report() == ["misuse: cudlaSubmitTask: the padding of x' is not zero"]


@on_jetson
def test_misuse_of_cudla_is_refused_and_reported(board):
    dla, handle = cudla.load(), c_void_p()
    refuses(board, "would need CUDA", dla.cudlaCreateDevice, 0, handle, 0)
    refuses(board, "no core 2", dla.cudlaCreateDevice, 2, handle, 1)
    with DlaEngine(doubler(board.folder)) as engine:
        device, slot = engine.loadables[0].device, engine.slots[0]
        task = engine._tasks[slot, 0].description
        refuses(board, "one loadable", dla.cudlaModuleLoadFromMemory, device, b"x", 1, handle, 0)
        refuses(board, "no stream", dla.cudlaSubmitTask, device, task, 1, 8, 0)
        for field, value, complaint in [
            ("numOutputTensors", 2, "1 outputs"),
            ("inputTensor", (c_void_p * 1)(slot.inputs["x"].memory.ctypes.data), "not imported"),
            ("inputTensor", task.outputTensor, "another size"),
            ("signalEvents", None, "one signal event"),
        ]:
            wrong = cudla.cudlaTask.from_buffer_copy(task)
            setattr(wrong, field, value)
            refuses(board, complaint, dla.cudlaSubmitTask, device, wrong, 1, None, 0)

        engine.submit(slot)
        refuses(board, "not cleared", dla.cudlaSubmitTask, device, task, 1, None, 0)
    refuses(board, "not a live device", dla.cudlaGetLastError, device)


@on_jetson
def test_a_core_has_sixteen_handles(board):
    dla = cudla.load()
    with ExitStack() as owner:
        for _ in range(16):
            nvsci.acquire(owner, lambda handle: dla.cudlaCreateDevice(0, handle, 1), dla.cudlaDestroyDevice)
        with pytest.raises(DeviceUnavailable, match=r"cudlaErrorOutOfResources.*16 models"):
            DlaEngine(doubler(board.folder))


@on_jetson
def test_misuse_of_nvsci_is_refused_and_reported(board):
    buf, sync = nvsci.load_buf(), nvsci.load_sync()
    with ExitStack() as owner:
        module = nvsci.open_buffer_module(owner)
        wanted = nvsci.acquire(owner, buf.NvSciBufAttrListCreate, buf.NvSciBufAttrListFree, module)
        sync_module = nvsci.acquire(owner, sync.NvSciSyncModuleOpen, sync.NvSciSyncModuleClose)
        waiter = nvsci.acquire(owner, sync.NvSciSyncAttrListCreate, sync.NvSciSyncAttrListFree, sync_module)
        for setter, target, values, complaint in [
            (buf.NvSciBufAttrListSetAttrs, wanted, {3: c_uint64(3)}, "takes 4 bytes, not 8"),
            (buf.NvSciBufAttrListSetAttrs, wanted, {5: c_bool(True)}, "not for a CPU and DLA tensor"),
            (buf.NvSciBufAttrListSetAttrs, waiter, {2: c_bool(True)}, "not a live"),
            (sync.NvSciSyncAttrListSetAttrs, waiter, {2: c_uint32(1)}, "takes 8 bytes, not 4"),
        ]:
            with pytest.raises(DriverError, match="BadParameter"):
                nvsci.set_attributes(setter, target, values)
            assert complaint in board.take_report()[0]
        refuses(board, "not a reconciled", buf.NvSciBufObjAlloc, wanted, c_void_p())
        with pytest.raises(DriverError, match="ReconciliationFailed"):
            nvsci.allocate_sync(owner, lambda signaler: cudla.load().cudlaGetNvSciSyncAttributes(signaler, 1))
        assert "the DLA as signaler" in board.take_report()[0]
        sync.NvSciSyncFenceWait(nvsci.Fence(), None, 1000)
        assert board.take_report() == ["misuse: NvSciSyncFenceWait: the fence is empty"]
    buf.NvSciBufAttrListFree(wanted)
    assert board.take_report() == ["misuse: NvSciBufAttrListFree: not a live list"]


def test_teardown_under_a_task_is_refused(tmp_path):
    script = """
import sys
from engines.dla.engine import DlaEngine
from engines.core.plan import Artifact
engine = DlaEngine(Artifact.model_validate_json(sys.argv[1]))
engine.submit(engine.slots[0])
engine._owner.close()
"""
    board = Board(tmp_path)
    board.inject("0 hang once")
    board.run_script(script, doubler(tmp_path).model_dump_json())
    assert {
        "misuse: cudlaMemUnregister: a task is in flight",
        "misuse: NvSciBufObjFree: cuDLA still has the buffer",
        "misuse: NvSciSyncObjFree: cuDLA still has the sync object",
        "misuse: cudlaModuleUnload: a task is in flight",
        "misuse: cudlaDestroyDevice: a task is in flight",
    } <= set(board.take_report())


def test_leaks_are_reported_at_teardown_and_at_exit(tmp_path):
    script = """
from ctypes import CDLL, byref, c_void_p
buf, module = CDLL("libnvscibuf.so.1"), c_void_p()
buf.NvSciBufModuleOpen(byref(module))
buf.NvSciBufAttrListCreate(module, byref(c_void_p()))
buf.NvSciBufModuleClose(module)
CDLL("libcudla.so.1").cudlaCreateDevice(0, byref(c_void_p()), 1)
"""
    board = Board(tmp_path)
    assert board.run_script(script).returncode == 0
    assert sorted(board.take_report()) == [
        "leak: NvSciBufModuleClose: NvSciBufAttrList",
        "leak: exit: NvSciBufAttrList",
        "leak: exit: cudlaDevHandle",
    ]


@pytest.mark.parametrize("layout", ["chw16", "dla_linear"])
@on_jetson
def test_silent_faults_come_once_or_until_the_file_is_emptied(board, layout):
    artifact = multiplier(board.folder, [spec("x", (1, 16, 2, 32))], [spec("y", (1, 16, 2, 32), layout=layout)])
    with DlaEngine(artifact) as engine:
        slot = engine.slots[0]
        board.inject("0 stale once after=1")
        earlier = fill(slot, 1)
        engine.run(slot)
        assert not runs_right(engine, 2)
        assert is_right(slot, earlier)
        assert runs_right(engine, 2)
        board.inject("* layout always")
        assert [runs_right(engine, 2), runs_right(engine, 3)] == [False, False]
        (board.folder / "faults").write_text("")
        assert runs_right(engine, 3)


@pytest.mark.parametrize("in_folder", [False, True])
@on_jetson
def test_replay_gives_each_input_its_own_answer(board, in_folder):
    os.environ["STANDIN_DLA_REPLAY_MS"] = "0.1"
    os.environ["STANDIN_DLA_RECORDINGS"] = str(board.folder / "recordings") if in_folder else ""
    shape = (1, 3, 200, 201)  # large enough to be hashed by samples
    artifact = multiplier(board.folder, [spec("x", shape, layout="dla_hwc4")], [spec("y", shape), spec("z", shape)])
    with DlaEngine(artifact) as engine:
        assert all(runs_right(engine, seed) for seed in (0, 1, 0, 2, 1, 1, 2))
        engine.slots[0].outputs["y"].memory[:] = 0  # which must not reach the recording
        assert runs_right(engine, 2)
    assert len(list(board.folder.glob("recordings/*"))) == (3 if in_folder else 0)


REPLAYER = """
import os, sys
from engines.dla.engine import DlaEngine
from engines.core.plan import Artifact

with DlaEngine(Artifact.model_validate_json(sys.argv[1])) as engine:
    engine.slots[0].inputs["x"].blocks[..., :3] = 4
    engine.run(engine.slots[0])
    print(engine.slots[0].outputs["y"].read().mean())
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no worker")
"""


@on_jetson
def test_recordings_serve_another_process_with_no_worker(board):
    os.environ |= {"STANDIN_DLA_REPLAY_MS": "1", "STANDIN_DLA_RECORDINGS": str(board.folder / "recordings")}
    artifact = doubler(board.folder)
    with DlaEngine(artifact) as engine:
        engine.slots[0].inputs["x"].blocks[..., :3] = 4
        engine.run(engine.slots[0])
    assert board.run_script(REPLAYER, artifact.model_dump_json()).stdout == "8.0\nno worker\n"


@on_jetson
def test_a_core_runs_the_tasks_of_all_its_handles_one_at_a_time(board):
    os.environ["STANDIN_DLA_REPLAY_MS"] = "20"
    artifact = doubler(board.folder)
    with DlaEngine(artifact) as first, DlaEngine(artifact) as second:
        first.run(first.slots[0])
        start = time.monotonic()
        first.submit(first.slots[0])
        second.run(second.slots[0])
        assert time.monotonic() - start >= 0.04  # a floor, which load cannot break


def test_first_runs_at_once_share_one_build_from_any_folder(tmp_path):
    link = tmp_path / "a link"
    link.symlink_to(AS_JETSON)
    environment = {**os.environ, "STANDIN_CACHE": str(tmp_path / "a cache"), "CC": "cc -Werror"}
    command = [link, "sh", "-c", 'ls "${LD_LIBRARY_PATH%%:*}"; exit 7']
    runs = [subprocess.Popen(command, cwd="/", env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    for run in runs:
        assert run.communicate()[0].split() == ["libcudla.so.1", "libnvscibuf.so.1", "libnvscisync.so.1"]
        assert run.returncode == 7
    assert len(list((tmp_path / "a cache").iterdir())) == 1
