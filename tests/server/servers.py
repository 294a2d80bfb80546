"""The real server on loopback: on a thread of the tests' process, or as the command."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import openai
from prometheus_client.parser import text_string_to_metric_families

from engram_deploy.server.app import load_served
from engram_deploy.server.process import listening_socket, make_server
from engram_deploy.server.settings import ServerSettings

NAME = "tiny"


@dataclass
class Served:
    port: int
    key: str | None = None

    def __post_init__(self):
        address = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(
            base_url=address, api_key=self.key or "none", max_retries=0, timeout=60
        )

    def complete(self, prompt, **fields):
        """Fields that OpenAI's client lacks go in `extra_body`."""
        return self.client.completions.create(model=NAME, prompt=prompt, **fields)

    def start(self, path, body=None, headers=()):
        """Sends a request, and returns its connection unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, dict(headers))
        return connection

    def call(self, path, body=None, headers=()):
        with closing(self.start(path, body, headers)) as connection:
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, (json.loads if is_json else bytes.decode)(response.read())

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(bundle, **options):
    settings = ServerSettings(str(bundle), NAME, port=0, backend="cpu", threads=1, **options)
    local = replace(settings, host="127.0.0.1")  # whatever address the app is told that it has
    with listening_socket(local) as listener, load_served(settings) as model:
        server = make_server(model, settings)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        served = Served(listener.getsockname()[1], settings.api_key)
        thread.start()
        try:
            with served.client:
                yield served
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def command(*arguments, **variables):
    """Yields the process, whose standard error holds what it logs after starting, and its port."""
    line = [sys.executable, "-m", "engram_deploy", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(
        line, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        try:
            found = (re.search(r"^Serving .*:(\d+)/v1$", said) for said in process.stderr)
            yield process, int(next(filter(None, found))[1])
        finally:
            process.kill()
