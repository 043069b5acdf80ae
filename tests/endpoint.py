"""A scripted OpenAI-compatible endpoint: a real HTTP server on the loopback interface."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Raw:
    """Any response. Text and bytes go as they are, an iterator of bytes piece by piece, the rest as JSON."""

    status: int
    body: Any = ""
    headers: Mapping[str, str] = field(default_factory=dict)


HANG_UP = Raw(0)  # Closes the connection without a word.


class Request(dict[str, Any]):
    """A parsed body, with the headers that it came with (their names in lower case)."""

    headers: dict[str, str]

    @property
    def prompt(self) -> str:
        return "\n".join(message["content"] for message in self["messages"])


def completion(content: Any, finish_reason: str = "stop", **fields: Any) -> Raw:
    """A completion with no usage, unless `fields` gives one."""
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
    }
    return Raw(200, {"id": "scripted", "object": "chat.completion", "choices": [choice], **fields})


class Endpoint:
    """`answer` gets each prompt, in a thread for each connection, once its request is in `requests`."""

    def __init__(
        self, answer: Callable[[str], str | Raw], models: Sequence[str | dict[str, Any]] | Raw = ("scripted",)
    ) -> None:
        self.answer, self.models = answer, models
        self.requests: list[Request] = []
        self.targets: list[str] = []  # The path and query of every request, listings included.
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self) -> Endpoint:
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.closed = True
        self._server.shutdown()
        self._server.server_close()

    def _complete(self, request: Request) -> Raw:
        self.requests.append(request)
        answer = self.answer(request.prompt)
        if isinstance(answer, Raw):
            return answer
        read, written = len(request.prompt) // 4 + 1, len(answer) // 4 + 1
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return completion(answer, model=request["model"], usage=usage)

    def _list(self) -> Raw:
        if isinstance(self.models, Raw):
            return self.models
        entries = [{"id": model} if isinstance(model, str) else model for model in self.models]
        return Raw(200, {"object": "list", "data": [{"object": "model", **entry} for entry in entries]})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    endpoint: Endpoint
    closed = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # Or each reply waits 40 ms between its headers and its body.
    server: _Server
    NOT_FOUND = Raw(404, "404 page not found")

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The client gave up.
            super().handle()

    def do_GET(self) -> None:
        self._send(self.server.endpoint._list() if self._route() == "/v1/models" else self.NOT_FOUND)

    def do_POST(self) -> None:
        request = Request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        request.headers = {name.lower(): value for name, value in self.headers.items()}
        if self.server.closed:  # A connection that was kept alive outlives the listening socket.
            self._send(HANG_UP)
        elif self._route() == "/v1/chat/completions":
            self._send(self.server.endpoint._complete(request))
        else:
            self._send(self.NOT_FOUND)

    def _route(self) -> str:
        self.server.endpoint.targets.append(self.path)
        return urlsplit(self.path).path

    def _send(self, raw: Raw) -> None:
        if raw is HANG_UP:
            self.close_connection = True
            return
        body, headers = raw.body, {"Content-Type": "application/json", **raw.headers}
        if isinstance(body, Iterator):
            headers["Connection"] = "close"
        else:
            if not isinstance(body, bytes):
                body = (body if isinstance(body, str) else json.dumps(body)).encode()
            headers["Content-Length"], body = str(len(body)), [body]
        self.send_response(raw.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in body:
            self.wfile.write(piece)

    def log_message(self, format: str, *args: Any) -> None:
        pass
