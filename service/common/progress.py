"""How a long task tells a progress bar where it is."""

from collections.abc import Callable

ShareProgress = Callable[[float, str], None]  # the share that is done, and what runs now
