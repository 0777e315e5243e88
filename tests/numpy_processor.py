"""Processing as an installation without the compiled kernels does it."""

from unittest.mock import patch

from engines.images import kernels
from engines.tasks.processor import Processor


def numpy_processor(artifact):
    with patch.object(kernels, "library", lambda: None):
        return Processor(artifact)
