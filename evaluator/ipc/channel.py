"""JSON messages, and file descriptors with them, over a Unix socket. Never a pickle."""

from __future__ import annotations

import json
import os
import select
import socket
import struct
import time
from collections.abc import Sequence

from ..protocol import Json

HEADER = struct.Struct("!I")
MAX_MESSAGE_BYTES = 32 << 20


class Channel:
    def __init__(self, end: socket.socket | int) -> None:
        self.socket = socket.socket(fileno=end) if isinstance(end, int) else end
        self.fds: list[int] = []  # Those that came with the latest message.

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        near, far = socket.socketpair()
        return cls(near), cls(far)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Json, fds: Sequence[int] = ()) -> None:
        body = json.dumps(message).encode()
        data = HEADER.pack(len(body)) + body
        sent = socket.send_fds(self.socket, [data], fds) if fds else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def poll(self, seconds: float) -> bool:
        """Whether a message, or the end of the connection, arrives within this time."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return bool(poller.poll(1000 * seconds))

    def spin(self, seconds: float) -> None:
        """Wait awake for a message, for at most this long. A core that has slept runs at half speed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.poll(0):
            os.sched_yield()

    def receive(self, timeout: float | None = None, max_fds: int = 0) -> Json:
        """Raises EOFError if the other end is gone, TimeoutError, or ValueError for what is no message."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self.fds = []
        (size,) = HEADER.unpack(self._read(HEADER.size, deadline, max_fds))
        if size > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message of {size} bytes")
        message = json.loads(self._read(size, deadline, 0))
        if not isinstance(message, dict):
            raise ValueError("a message that is no JSON object")
        return message

    def _read(self, size: int, deadline: float | None, max_fds: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if deadline is not None:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                self.socket.settimeout(left)
            try:
                chunk, fds, _, _ = socket.recv_fds(self.socket, size - len(data), max_fds)
            except ConnectionError:
                raise EOFError from None
            if not chunk:
                raise EOFError
            data += chunk
            self.fds += fds
        return data

    def close(self) -> None:
        self.socket.close()
