import socket
import threading

import pytest

from service.processes.channel import Channel


def test_messages_arrive_whole_and_in_order_through_a_full_socket():
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    sender, receiver = Channel(ours), Channel(theirs)
    messages = [bytes([number]) * size for number, size in enumerate([0, 15_000, 1, 300_000, 9_000] * 20)]

    def send_all():
        for message in messages:
            sender.send(message)
        sender.close()

    threading.Thread(target=send_all, daemon=True).start()
    assert [receiver.receive() for _ in messages] == messages
    with pytest.raises(EOFError):
        receiver.receive()
    with pytest.raises(BrokenPipeError):
        receiver.send("nobody listens")
    receiver.close()
