import ctypes

import pytest

from service.processes.calls import Child
from service.tools.doctor.selftest.context import cuda_state
from tests.service.tools.doctor.libcuda import build_libcuda


def test_the_driver_is_asked_only_once_something_else_has_mapped_it(tmp_path, monkeypatch):
    driver = build_libcuda(tmp_path / "a folder")
    lookalike = driver.with_name("libcudla.so.1")
    lookalike.write_bytes(driver.read_bytes())
    (driver.parent / "libcuda.so.1").symlink_to(driver)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.parent))
    with Child() as child:
        child.call(exec, "import ctypes; ctypes.CDLL('libcudla.so.1')")
        assert [child.call(cuda_state).evidence for _ in range(2)] == ["libcuda is not mapped"] * 2
        for variable, value, has_context, words in [
            ("status", 3, False, "never initialised"),
            ("status", 999, None, "error 999"),
            ("status", 0, False, "no active primary"),
            ("primary_active", 1, True, "cuDevicePrimaryCtxGetState"),
            ("current", 1, True, "cuCtxGetCurrent"),
        ]:
            child.call(
                exec, f"import ctypes as c; c.c_int.in_dll(c.CDLL('libcuda.so.1'), '{variable}').value = {value}"
            )
            state = child.call(cuda_state)
            assert state.has_context is has_context and words in state.evidence


@pytest.mark.gpu
def test_the_real_driver_shows_a_context_only_while_there_is_one():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("needs NVIDIA's driver")
    with Child() as child:
        for call, has_context in [
            ("cuDriverGetVersion(c.byref(c.c_int()))", False),
            ("cuInit(0)", False),
            ("cuDevicePrimaryCtxRetain(c.byref(c.c_void_p()), 0)", True),
            ("cuDevicePrimaryCtxRelease_v2(0)", False),
            ("cuCtxCreate_v2(c.byref(c.c_void_p()), 0, 0)", True),
        ]:
            child.call(exec, f"import ctypes as c; assert c.CDLL('libcuda.so.1').{call} == 0")
            assert child.call(cuda_state).has_context is has_context, call
