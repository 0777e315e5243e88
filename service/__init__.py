"""The server and its commands."""

import sys

from service.common.compilation import CompiledFinder

sys.meta_path.insert(0, CompiledFinder())
