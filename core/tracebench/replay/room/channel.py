"""Messages between the parent and the worker. They are never pickled, since the worker runs untrusted code."""

import socket
import struct
from typing import Any

from tracebench.capsule.format import payloads

_LENGTH = struct.Struct("<Q")


def send(channel: socket.socket, message: object) -> None:
    data = payloads.encode(message)
    channel.sendall(_LENGTH.pack(len(data)) + data)


def receive(channel: socket.socket) -> Any:
    """Read one message. Raise EOFError if the other process has exited."""
    return payloads.decode(_read(channel, _LENGTH.unpack(_read(channel, _LENGTH.size))[0]))


def _read(channel: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (block := channel.recv(min(size - len(data), 1 << 20))):
            raise EOFError
        data += block
    return bytes(data)
