"""Messages between a process and its own children: batches as pickles, each behind its length, on a socket pair."""

import pickle
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

_LENGTH = struct.Struct("<Q")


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
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, *messages: object) -> None:
        data = encode(messages)
        with self._sending:
            self._connection.sendall(data)

    def receive(self) -> Any:
        """A message that was sent alone."""
        (message,) = self.receive_batch()
        return message

    def receive_batch(self) -> Any:
        """Raises EOFError once the other side has gone."""
        return _decode(self._read(_LENGTH.unpack(self._read(_LENGTH.size))[0]))

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except ConnectionError as error:
            raise EOFError from error
        if len(data) < size:
            raise EOFError
        return data
