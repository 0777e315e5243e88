import gc
import json
import os
import signal

import pytest

from engines.core.errors import DeviceFault, DeviceUnavailable, ModelError
from engines.dla import probe
from engines.dla.engine import DlaEngine
from tests.engines.dla.jetson import Board, live_handles, on_jetson
from tests.engines.dla.loadables import doubler, fill, is_right, multiplier, runs_right, spec
from tests.engines.dla.observed import ObservedEngine

INPUT_FORMS = [
    ("float16", "dla_hwc4", 3),
    ("float16", "dla_hwc4", 1),
    ("float16", "dla_linear", 5),
    ("float16", "chw16", 35),
    ("int8", "dla_hwc4", 3),
    ("int8", "dla_hwc4", 4),
    ("int8", "dla_linear", 5),
    ("int8", "chw32", 35),
]
OUTPUT_FORMS = [("float16", "chw16"), ("float16", "dla_linear"), ("int8", "chw32"), ("int8", "dla_linear")]


@pytest.mark.parametrize(("dtype", "layout", "channels"), INPUT_FORMS)
@pytest.mark.parametrize(("core", "soc"), [(0, "orin"), (1, "xavier")])
@on_jetson
def test_each_layout_and_precision_gives_exact_results(board, core, soc, dtype, layout, channels):
    os.environ["STANDIN_DLA_BOARD"] = soc
    shape, before = (2, channels, 3, 17), live_handles()
    for output in OUTPUT_FORMS:
        precision = "int8" if "int8" in (dtype, output[0]) else "fp16"
        artifact = multiplier(board.folder, [spec("x", shape, dtype, layout)], [spec("y", shape, *output)], precision)
        with DlaEngine(artifact, core=core) as engine:
            assert runs_right(engine), output
            assert all(b.uncached for b in (engine.slots[0].inputs["x"], engine.slots[0].outputs["y"]))
    assert live_handles() == before


@pytest.mark.parametrize("names", [("a", "b", "c", "d"), ("a", "a'", "é" * 50, "x" * 79)])
@on_jetson
def test_tensors_of_one_shape_are_told_apart_by_name(board, names):
    tensors = [spec(name, (1, 2, 3, 4)) for name in names]
    with ObservedEngine(multiplier(board.folder, tensors[:2], tensors[2:])) as engine:
        assert [row["tensor"] for row in engine.describe()["outputs"]] == [names[3], names[2]]
        assert tuple(engine.slots[0].outputs) == names[2:]
        assert runs_right(engine)


@on_jetson
def test_queued_slots_on_both_cores_each_get_their_own_answer(board):
    artifact = doubler(board.folder)
    with DlaEngine(artifact, core=0, slots=3) as first, DlaEngine(artifact, core=1, slots=3) as second:
        gc.collect()  # the tasks' arrays must outlive their making
        queued = []
        for seed in range(200):
            engine = (first, second)[seed % 2]
            slot = engine.slots[seed // 2 % 3]
            queued.append((engine, slot, fill(slot, seed)))
            engine.submit(slot)
            if len(queued) == 2 * engine.queue_depth:
                engine, slot, written = queued.pop(0)
                engine.wait(slot)
                assert is_right(slot, written)


@on_jetson
def test_calls_out_of_order_are_refused(board):
    with DlaEngine(doubler(board.folder), slots=3) as engine:
        first, second, third = engine.slots
        engine.submit(first)
        with pytest.raises(ValueError, match="idle"):
            engine.submit(first)
        engine.submit(second)
        with pytest.raises(ValueError, match="full"):
            engine.submit(third)
        with pytest.raises(ValueError, match="oldest"):
            engine.wait(second)
    engine.close()
    with pytest.raises(ValueError, match="idle"):
        engine.submit(first)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hardware once", r"cudlaGetLastError returned cudlaErrorDlaErrEngineTimeout \(0x40000006\).*dmesg"),
        ("hardware once status=0x40000003", "cudlaErrorDlaErrNoMem.*Free memory"),
        ("submit once", r"cudlaSubmitTask returned cudlaErrorUmd \(7\).*selftest"),
        ("submit once status=99", r"an unknown status \(99\)"),
    ],
)
@on_jetson
def test_a_fault_ends_its_engine_frees_nothing_and_spares_the_other_core(board, fault, message):
    artifact = doubler(board.folder)
    with DlaEngine(artifact, core=0) as other:
        engine = DlaEngine(artifact, core=1)
        slot, held = engine.slots[0], live_handles()
        assert runs_right(engine)
        board.inject(f"1 {fault}")
        assert runs_right(other)
        for call in (engine.run, engine.wait, engine.submit):  # the outputs still hold the last answer
            with pytest.raises(DeviceFault, match=f"DLA core 1 failed: .*{message}"):
                call(slot)
        engine.close()
        assert live_handles() == held
        assert runs_right(other, seed=1)


@pytest.mark.parametrize(
    "call",
    [
        "cudlaDeviceGetCount",
        "cudlaCreateDevice",
        "cudlaModuleLoadFromMemory",
        "cudlaModuleGetAttributes",
        "cudlaGetNvSciSyncAttributes",
        "cudlaImportExternalSemaphore",
        "cudlaImportExternalMemory",
        *(f"NvSciBuf{name}" for name in ("ModuleOpen", "ObjAlloc", "ObjGetCpuPtr")),
        *(f"NvSciSync{name}" for name in ("ModuleOpen", "ObjAlloc", "CpuWaitContextAlloc")),
        *(f"NvSci{kind}AttrList{name}" for kind in ("Buf", "Sync") for name in ("Create", "SetAttrs", "Reconcile")),
    ],
)
@on_jetson
def test_set_up_that_fails_at_any_call_names_it_and_leaves_nothing(board, call):
    artifact, before = doubler(board.folder), live_handles()
    for successes in range(10):
        board.inject(f"* {call} once after={successes}")
        try:
            DlaEngine(artifact, slots=2).close()
            break
        except (DeviceUnavailable, ModelError) as error:
            assert f"{call} returned " in str(error)
            assert "unknown status" not in str(error)
            assert live_handles() == before
    assert 0 < successes < 9


@on_jetson
def test_calls_that_old_drivers_lack_are_not_needed(board):
    board.inject("* cudlaSetTaskTimeoutInMs always\n* cudlaDeviceGetAttribute always")
    with ObservedEngine(doubler(board.folder)) as engine:
        assert runs_right(engine)
        assert (engine.describe()["task_timeout_set"], engine.describe()["device_version"]) == (False, None)


@on_jetson
def test_a_wrong_file_is_refused_in_words(board):
    artifact, before = doubler(board.folder), live_handles()
    path = board.folder / "loadable.bin"
    for content, message in [
        (path.read_bytes()[:-1], r"cudlaErrorUmd \(7\).*cut short"),
        (b"ftrt" + bytes(100), "is a TensorRT engine"),
        (b"", "is empty"),
        (None, "cannot be read"),
    ]:
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(ModelError, match=f"loadable.bin.*{message}.*abreast build"):
            DlaEngine(artifact)
    assert live_handles() == before


@on_jetson
def test_a_loadable_of_another_plan_is_refused(board):
    artifact, before = doubler(board.folder), live_handles()
    doubler(board.folder, shape=(1, 3, 5, 8))
    with pytest.raises(ModelError, match=r"does not match its plan: 'x' has the shape \(1, 4, 5, 8\)"):
        DlaEngine(artifact)
    assert live_handles() == before


@on_jetson
def test_probe_tells_what_the_board_has(board):
    assert probe.core_count() == 2
    assert probe.library_versions() == {"cudla": "1.5.0", "nvscibuf": "2.10", "nvscisync": "2.6"}
    board.inject("* cudlaDeviceGetCount once status=15")
    with pytest.raises(DeviceUnavailable, match=r"cudlaErrorDriverNotFound.*--runtime nvidia"):
        probe.core_count()
    os.environ["STANDIN_DLA_CORES"] = "1"
    with pytest.raises(DeviceUnavailable, match=r'no DLA core 1\. Use "dla:0"\.'):
        DlaEngine(doubler(board.folder), core=1)
    os.environ["STANDIN_DLA_CORES"] = "0"
    with pytest.raises(DeviceUnavailable, match="has no DLA"):
        probe.core_count()


LANE = """
import json, sys
from pathlib import Path
from engines.dla.engine import DlaEngine
from engines.core.errors import DeviceFault
from engines.core.plan import Artifact

artifact, facts = Artifact.model_validate_json(sys.argv[1]), {}
with DlaEngine(artifact, core=1, timeout_s=0.05) as hung, DlaEngine(artifact, core=0, timeout_s=60) as engine:
    try:
        hung.run(hung.slots[0])
    except DeviceFault as fault:
        facts["fault"] = str(fault)
    engine.run(engine.slots[0])
    facts["modules"] = sorted({name.split(".")[0] for name in sys.modules})
    facts["libraries"] = [Path(line).name for line in Path("/proc/self/maps").read_text().splitlines()]
    print(json.dumps(facts), flush=True)
    engine.run(engine.slots[0])
"""


def test_a_process_outlives_a_hung_core_and_loads_no_cuda(tmp_path):
    board = Board(tmp_path)
    board.inject("1 hang once\n0 abort once after=1")
    # This returns only when the stand-in's worker, which shares the pipes, has followed the aborted process.
    process = board.run_script(LANE, doubler(board.folder).model_dump_json())
    assert process.returncode == -signal.SIGABRT, process.stderr
    lane = json.loads(process.stdout)
    assert "core 1 failed: NvSciSyncFenceWait returned NvSciError_Timeout (0x200)" in lane["fault"]
    assert "within 0.05 s" in lane["fault"]
    assert not {"cuda", "pycuda", "tensorrt", "onnx", "onnxruntime"} & set(lane["modules"])
    assert "libcudla.so.1" in lane["libraries"]
    assert not [name for name in lane["libraries"] if name.startswith(("libcuda", "libnvinfer"))]
