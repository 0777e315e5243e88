import mmap
import subprocess
import sys

import numpy as np

from engines.images.memory import POOLED_FROM_BYTES, BufferPool


def test_large_buffers_are_reused_within_a_size_class_but_never_lent_twice():
    pool = BufferPool()
    with pool.borrow((600_000,)) as first, pool.borrow((600_000,)) as second:
        assert not np.shares_memory(first, second)
    with pool.borrow((400, 1000), np.float16) as third:
        assert (third.shape, third.dtype) == ((400, 1000), np.float16)
        assert np.shares_memory(third, first)


def test_the_pool_keeps_no_small_buffers_and_no_more_than_its_bound():
    pool = BufferPool(max_idle_bytes=2 << 20)
    with pool.borrow((POOLED_FROM_BYTES - 1,)), pool.borrow((3 << 20,)):
        pass
    assert pool.idle_bytes == 0
    with pool.borrow((900_000,)), pool.borrow((900_000,)), pool.borrow((900_000,)):
        pass
    assert pool.idle_bytes == 2 << 20


FAULTS = """
import resource
from engines.images.memory import keep_large_buffers

assert keep_large_buffers()
frame = b"x" * 20_000_000
del frame
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
frames = [b"x" * 6_000_000 for _ in range(3)]
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def test_freed_frames_are_reused_without_page_faults():
    faults = subprocess.run([sys.executable, "-c", FAULTS], capture_output=True, text=True, check=True).stdout
    assert int(faults) < 100  # of 4,400 pages


RELEASE = """
from pathlib import Path
from engines.images.memory import keep_large_buffers, release_freed_memory

def resident_pages():
    return int(Path("/proc/self/statm").read_text().split()[1])

assert keep_large_buffers()
engine, successor = b"x" * 20_000_000, b"x" * 1_000_000
del engine
before = resident_pages()
release_freed_memory()
print(before - resident_pages())
"""


def test_freed_memory_goes_back_to_the_system_on_request_even_from_below_a_live_buffer():
    pages = subprocess.run([sys.executable, "-c", RELEASE], capture_output=True, text=True, check=True).stdout
    assert int(pages) * mmap.PAGESIZE > 19_000_000
