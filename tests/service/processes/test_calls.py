import os
import time

import pytest

from service.processes.calls import CallFailed, Child
from tests.servers import is_running


def test_a_hang_an_abort_and_an_exception_each_end_only_their_call():
    with Child() as child:
        first = child.call(os.getpid)
        with pytest.raises(CallFailed, match=r"no answer in 0\.1 s"):
            child.call(time.sleep, 600, seconds=0.1)
        assert not is_running(first)

        abort = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.write(2, b'Oh'); os.abort()"
        with pytest.raises(CallFailed, match=r"signal 6 .* It last printed: Oh$") as caught:
            child.call(exec, abort)
        assert not caught.value.explained

        with pytest.raises(CallFailed, match="ValueError: invalid literal") as caught:
            child.call(int, "x")
        assert "Traceback" in caught.value.output
        last = child.call(os.getpid)
    assert not is_running(last)


def test_after_a_device_fault_the_next_call_has_a_new_process():
    with Child() as child:
        first = child.call(os.getpid)
        for error, same_process in (("DeviceUnavailable", True), ("DeviceFault", False)):
            with pytest.raises(CallFailed, match=r"^Cause\. Remedy\.$") as caught:
                child.call(exec, f"from engines.core import errors; raise errors.{error}('Cause. Remedy.')")
            assert caught.value.explained
            assert (child.call(os.getpid) == first) == same_process
