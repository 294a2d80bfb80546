"""Starting a server on loopback, and a client light enough to share its cores."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
_START_SECONDS = 300


class Refused(Exception):
    """Its first argument is the status."""


@dataclass(frozen=True)
class Streamed:
    text: str
    tokens: int
    times: list[float]  # the clock when it was sent, and at each part that had text

    @property
    def first_token(self) -> float:
        return self.times[1] - self.times[0]


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @contextmanager
    def request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        content = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            method, headers = (
                "GET" if body is None else "POST",
                {"Content-Type": "application/json"},
            )
            connection.request(method, path, content, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise Refused(response.status, response.read())
                yield response

    def call(self, path: str, body: Any = None) -> Any:
        with self.request(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Streamed:
        text, tokens, times = "", 0, [time.perf_counter()]
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        with self.request(path, body | streamed) as response:
            for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                if "error" in chunk:
                    raise Refused(500, chunk)
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                for choice in chunk["choices"]:
                    if part := choice.get("text") or choice.get("delta", {}).get("content"):
                        text += part
                        times.append(time.perf_counter())
        return Streamed(text, tokens, times)


@contextmanager
def running(*command: object) -> Iterator[Server]:
    """The command is given `--port`, and is ready once `/health` answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server, deadline = Server(port, process.pid), time.monotonic() + _START_SECONDS
            while True:
                with suppress(OSError, Refused):
                    server.call("/health")
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{line} did not start.")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def ours(bundle: Path, threads: int, *options: object) -> Any:
    program = sys.executable, "-m", "engram_deploy", "serve"
    return running(*program, bundle, "--backend", "cpu", "--threads", threads, *options)
