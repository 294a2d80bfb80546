"""The server on a real Ray. Starting one is slow, so one test checks a lot."""

import re
import socket
from contextlib import suppress

import openai
import pytest

import engram_deploy as ed
from engram_deploy.server.settings import API_KEY_VARIABLE
from tests.cluster.processes import (
    DECODER,
    assert_private,
    descendants,
    ray_folder,
    still_running,
)
from tests.server.servers import NAME, Served, command, wait_until

KEY, PROMPT, ROWS = "sk-not-for-logs", "GATTACAGATTACA", 64


def test_two_replicas_serve_and_survive_a_death():
    with ed.load(DECODER, "cpu", 1) as model:
        expected = model.decode(model.generate([model.encode(PROMPT)], 40)[0])
    # One request of ROWS choices fills a replica, and lasts a while.
    options = "--replicas", 2, "--max-batch", 1, "--max-queue", ROWS - 1, "--api-key", KEY
    variables = {"RAY_BACKEND_LOG_LEVEL": "info", API_KEY_VARIABLE: KEY}
    with command(DECODER, "--name", NAME, *options, **variables) as (server, port):
        served = Served(port, KEY)

        def start():
            stream = served.complete(PROMPT, max_tokens=40, temperature=0, n=ROWS, stream=True)
            return stream, next(stream)

        def finishes(stream, first):
            texts = [""] * ROWS
            try:
                for chunk in first, *stream:
                    texts[chunk.choices[0].index] += chunk.choices[0].text
            except openai.APIConnectionError:
                return False
            assert texts == [expected] * ROWS
            return True

        def admitted():
            with suppress(openai.RateLimitError):
                running.append(start())
            return len(running) == 2

        def gave_up():
            """Either replica may answer, and only one has had a request."""
            report = served.call("/metrics", headers={"Authorization": f"Bearer {KEY}"})[1]
            names = "generated_tokens_total", "requests_running", "requests_waiting"
            lines = (re.search(rf'\nengram_{n}{{replica="\w+"}} (.*)', report) for n in names)
            tokens, *rows = (float(line[1]) for line in lines)
            assert tokens < 40 * ROWS
            return tokens and not any(rows)

        assert served.call("/v1/models")[0] == 401
        assert_private(server.pid)
        replicas = descendants(server.pid, "ray::ServeReplica")
        assert len(replicas) == 2

        start()[0].close()
        wait_until(gave_up)

        running = []
        wait_until(admitted)
        with pytest.raises(openai.RateLimitError) as refusal:
            start()
        assert "queue is full" in refusal.value.body["message"]  # the app's own answer
        replicas[0].kill()
        assert sorted(finishes(*request) for request in running) == [False, True]
        for _ in range(6):
            assert served.complete(PROMPT, max_tokens=40, temperature=0).choices[0].text == expected

        folder = ray_folder(server.pid)
        logs = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
        assert b"ServeReplica" in logs and KEY.encode() not in logs and PROMPT.encode() not in logs

        last, started = start(), descendants(server.pid)
        server.terminate()
        assert finishes(*last)
        assert server.communicate() == ("", "Finishing the running requests...\n")
        assert server.returncode == 0
        assert not still_running(started) and not folder.exists()


def test_a_port_in_use_and_a_bad_bundle_are_refused_before_ray_starts(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for bundle, message in (DECODER, f"port {port}"), (tmp_path, "is not a bundle"):
            result = cli("serve", bundle, "--replicas", 2, "--port", port)
            assert result.status == 2 and message in result.err and "Ray" not in result.err
