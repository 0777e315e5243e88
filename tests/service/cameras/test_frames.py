"""The buffers between a camera's process and the front, with both ends in this process."""

from types import SimpleNamespace

import pytest

from service.cameras.frame_writer import FrameWriter
from service.cameras.frames import FrameBuffers
from service.cameras.messages import FrameWritten, NeedBuffers
from service.processes.shared_memory import SharedPool


class CountingPool:
    def __init__(self):
        self._pool, self.taken = SharedPool(), set()
        self.fd = self._pool.fd

    def acquire(self, size):
        self.taken.add((buffer := self._pool.acquire(size)).offset)
        return buffer

    def release(self, buffer):
        self.taken.remove(buffer.offset)
        self._pool.release(buffer)


@pytest.fixture
def ends():
    def hear(message):
        if isinstance(message, NeedBuffers):
            ends.buffers.provide(message)
        elif isinstance(message, FrameWritten):
            ends.frames.append(ends.buffers.frame_of(message))

    pool = CountingPool()
    writer = FrameWriter(SimpleNamespace(send=hear), pool.fd)
    ends = SimpleNamespace(pool=pool, buffers=FrameBuffers(pool, writer.add_buffer), frames=[])
    ends.write = lambda width, value: writer.write(width, 2, "bgr", 0.0, lambda into: into.fill(value))
    yield ends
    pool._pool.close()


def test_a_frame_is_not_overwritten_until_its_last_user_lets_go(ends):
    for value in range(20):
        ends.write(4, value)
    assert [frame.pixels.data[0] for frame in ends.frames] == list(range(6))
    give_back = ends.frames[0].lend()
    ends.frames[0].release()
    ends.write(4, 100)
    assert len(ends.frames) == 6
    give_back()
    ends.write(4, 101)
    assert [frame.pixels.data[0] for frame in ends.frames[1:]] == [1, 2, 3, 4, 5, 101]


def test_every_buffer_returns_to_the_pool_after_changes_of_size_and_the_end_of_the_process(ends):
    for value, width in enumerate((4, 8, 4)):
        ends.write(width, value)
    ends.frames[0].release()  # of the same size as the present ones, and no longer the process's
    ends.buffers.take_back()
    assert ends.pool.taken == {frame.buffer.offset for frame in ends.frames[1:]}
    assert [bytes(frame.pixels.data) for frame in ends.frames[1:]] == [b"\1" * 48, b"\2" * 24]
    for frame in ends.frames[1:]:
        frame.release()
    assert not ends.pool.taken
