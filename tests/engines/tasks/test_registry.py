import subprocess
import sys
from typing import get_args

from engines.core.plan import TaskName
from engines.tasks.registry import TASKS
from tests.servers import ROOT


def test_every_name_has_its_task_and_raw_is_tried_last():
    assert set(TASKS) == set(get_args(TaskName))
    assert list(TASKS)[-1] == "raw"


def test_the_front_can_import_every_task_without_a_decoder_or_onnx():
    code = "import sys, service.api.server; print(*{'cv2', 'PIL', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == ""
