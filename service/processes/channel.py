"""Messages between a process and its own children: batches as pickles, each behind its length, on a socket pair."""

import ctypes
import pickle
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

_LENGTH = struct.Struct("<Q")
_RECEIVE_BYTES = 64 << 10
_SHORT_BYTES = 16 << 10
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_send_keeping_gil = ctypes.PyDLL(None).send  # `socket.send` gives it up, and it takes longer to get back
_send_keeping_gil.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int


_compact_kinds: dict[str, type[tuple[Any, ...]]] = {}
_compact_names: dict[type, str] = {}


def send_compactly(*kinds: type[tuple[Any, ...]]) -> None:
    """These named tuples will cross as plain ones, which is several times as fast. Both sides must have said so."""
    for kind in kinds:
        _compact_kinds[kind.__name__], _compact_names[kind] = kind, kind.__name__


def encode(messages: tuple[Any, ...]) -> bytes:
    plain = [(name, each[:]) if (name := _compact_names.get(type(each))) else (None, each) for each in messages]
    body = pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def _decode(body: bytes | bytearray) -> list[Any]:
    return [tuple.__new__(_compact_kinds[name], each) if name else each for name, each in pickle.loads(body)]


class MessageDecoder:
    """For an event loop, which is handed bytes as they come."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        pending = self._pending
        pending += data
        while len(pending) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(pending)[0]
            if len(pending) < end:
                return
            messages = _decode(pending[_LENGTH.size : end])
            del pending[:end]
            yield from messages


class Channel:
    """For threads. Any may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, *messages: object) -> None:
        data = encode(messages)
        with self._sending:
            size = len(data)
            sent = _send_keeping_gil(self._connection.fileno(), data, size, _AT_ONCE) if size <= _SHORT_BYTES else 0
            if sent < size:  # this waits for room, or raises the error
                self._connection.sendall(memoryview(data)[max(sent, 0) :])

    def receive(self) -> Any:
        """A message that was sent alone."""
        (message,) = self.receive_batch()
        return message

    def receive_batch(self) -> Any:
        """Raises EOFError once the other side has gone."""
        received, start = self._received, _LENGTH.size
        while len(received) < start or len(received) < (end := start + _LENGTH.unpack_from(received)[0]):
            try:
                data = self._connection.recv(_RECEIVE_BYTES)
            except ConnectionError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            received += data
        body = received[start:end]
        del received[:end]
        return _decode(body)

    def close(self) -> None:
        self._connection.close()
