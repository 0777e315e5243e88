import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from service.processes.shared_memory import SharedPool
from service.processes.shared_reader import SharedReader

MEGABYTE = 1 << 20


@pytest.fixture
def pool():
    pool = SharedPool(most_idle_bytes=4 * MEGABYTE)
    yield pool
    pool.close()


def filled(pool, size, value):
    buffer = pool.acquire(size)
    buffer.view[:] = bytes([value]) * size
    return buffer


def test_buffers_in_use_never_overlap_and_a_reader_follows_the_file_as_it_grows(pool):
    reader, sizes = SharedReader(pool.fd), [0, 1, 65_536, 65_537, 3 * MEGABYTE, 33 * MEGABYTE, 1, 3 * MEGABYTE]
    buffers = [filled(pool, size, value) for value, size in enumerate(sizes)]
    for value, (buffer, size) in enumerate(zip(buffers, sizes, strict=True)):
        view = reader.view(buffer.region_of(buffer.view))
        assert view.readonly and bytes(view) == bytes([value]) * size


def read_while_the_file_grows():
    """The values that six threads found in its last byte."""
    sys.setswitchinterval(1e-5)
    pool = SharedPool()
    reader, end, is_growing = SharedReader(pool.fd), 0, True

    def follow():
        values = set()
        while is_growing:
            if end:
                values.add(reader.view((end, 1))[0])
        return values

    with ThreadPoolExecutor(6) as threads:
        followers = [threads.submit(follow) for _ in range(6)]
        for offset in range(64 * MEGABYTE, 66 * MEGABYTE, 4096):
            os.pwrite(pool.fd, b"\x07", offset)
            end = offset
            time.sleep(0.0002)
        is_growing = False
    return set().union(*(each.result() for each in followers))


def test_many_threads_can_follow_the_file_at_once():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # a failure is a segmentation fault
        assert process.submit(read_while_the_file_grows).result() == {7}


def test_a_part_is_found_only_in_its_own_buffer(pool):
    first, second = filled(pool, 100, 1), filled(pool, 100, 2)
    assert second.region_of(second.view[10:30]) == (second.offset + 10, 20)
    assert first.region_of(second.view[10:30]) is None
    assert first.region_of(memoryview(bytes(first.view))) is None


def test_a_buffer_is_reused_and_a_burst_is_given_back_to_the_system(pool):
    burst = [filled(pool, MEGABYTE, 7) for _ in range(20)]
    assert os.fstat(pool.fd).st_blocks * 512 >= 20 * MEGABYTE
    for buffer in burst:
        pool.release(buffer)
    assert os.fstat(pool.fd).st_blocks * 512 <= 4 * MEGABYTE
    again = pool.acquire(MEGABYTE - 1)
    assert (again.offset, again.resident) == (burst[-1].offset, MEGABYTE)
