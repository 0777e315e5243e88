"""Messages between a process and its own children: batches as pickles, each behind its length, on a socket pair."""

import ctypes
import pickle
import socket
import struct
import threading
from typing import Any, Final

_LENGTH: Final = struct.Struct("<Q")
_LENGTH_BYTES: Final = _LENGTH.size
_RECEIVE_BYTES: Final = 64 << 10
_SHORT_BYTES: Final = 16 << 10
_AT_ONCE: Final = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_send_keeping_gil = ctypes.PyDLL(None).send  # `socket.send` gives it up, and it takes longer to get back
_send_keeping_gil.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int


_compact_kinds: Final[dict[str, type[tuple[Any, ...]]]] = {}
_compact_names: Final[dict[type, str]] = {}


def send_compactly(*kinds: type[tuple[Any, ...]]) -> None:
    """These named tuples will cross as plain ones, which is several times as fast. Both sides must have said so."""
    for kind in kinds:
        _compact_kinds[kind.__name__], _compact_names[kind] = kind, kind.__name__


def encode(messages: tuple[Any, ...]) -> bytes:
    plain = [(name, each[:]) if (name := _compact_names.get(type(each))) else (None, each) for each in messages]
    body = pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def _end_of_batch(data: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(data)[0]
    return _LENGTH_BYTES + length


def _decode(body: bytes | bytearray) -> list[Any]:
    return [tuple.__new__(_compact_kinds[name], each) if name else each for name, each in pickle.loads(body)]


class MessageDecoder:
    """For an event loop, which is handed bytes as they come."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        pending, messages = self._pending, []
        if not pending and len(data) > _LENGTH_BYTES and len(data) == _end_of_batch(data):  # nearly always
            return _decode(data[_LENGTH_BYTES:])
        pending += data
        while len(pending) >= _LENGTH_BYTES and len(pending) >= (end := _end_of_batch(pending)):
            messages += _decode(pending[_LENGTH_BYTES:end])
            del pending[:end]
        return messages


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
        received = self._received
        while len(received) < _LENGTH_BYTES or len(received) < (end := _end_of_batch(received)):
            try:
                data = self._connection.recv(_RECEIVE_BYTES)
            except ConnectionError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            received += data
        body = received[_LENGTH_BYTES:end]
        del received[:end]
        return _decode(body)

    def close(self) -> None:
        self._connection.close()
