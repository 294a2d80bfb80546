"""Bad requests, other origins, limits, and clients that leave or stall."""

import json
import signal
import socket
from contextlib import closing, contextmanager

import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engram_deploy as ed
from engram_deploy.server import guard, schemas
from engram_deploy.server.settings import API_KEY_VARIABLE, MAX_BODY_BYTES
from tests.server.servers import NAME, Served, command, serving, wait_until
from tests.small_models import checkpoint
from tests.tampering import copy_of

COMPLETE, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
USER = {"role": "user", "content": "Hi"}
SOUND = {
    COMPLETE: {"prompt": "The", "max_tokens": 2},
    CHAT: {"messages": [USER], "max_tokens": 2},
    EMBED: {"input": "The"},
}
LONG = {"prompt": [5], "max_tokens": 100, "ignore_eos": True}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (COMPLETE, {"frequency_penalty": 0.5}, "not support 'frequency_penalty'"),
        (COMPLETE, {"suffix": "x"}, "not support 'suffix'"),
        (COMPLETE, {"best_of": 3}, "best_of"),
        (COMPLETE, {"temprature": 0}, "not support 'temprature'"),
        (COMPLETE, {"stream_options": {"other": 1}}, "not support 'other'"),
        (COMPLETE, {"prompt": None}, "prompt: Field required"),
        (COMPLETE, {"prompt": ""}, "prompt is empty"),
        (COMPLETE, {"prompt": [[1], [300]]}, "300 at position 0 of prompt[1]"),
        (COMPLETE, {"prompt": [1.0]}, "integers"),
        (COMPLETE, {"prompt": "\ud800"}, "position 1"),
        (COMPLETE, {"prompt": [1] * 129}, "129 tokens, but the context holds 128"),
        (COMPLETE, {"prompt": "a" * 5000}, "5,000 characters"),
        (COMPLETE, {"prompt": ["a"] * 65, "n": 2}, "up to 64 entries"),
        (COMPLETE, {"max_tokens": 128}, "room for 126 new ones, not 128"),
        (COMPLETE, {"n": 129}, "n: Input should be less"),
        (COMPLETE, {"temperature": "0"}, "temperature"),
        (COMPLETE, {"temperature": -1}, "temperature must be 0 or more"),
        (COMPLETE, {"logprobs": 21}, "logprobs"),
        (COMPLETE, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (COMPLETE, {"stop": {"a": 1}}, "stop must be"),
        (COMPLETE, {"stream": True, "min_tokens": 1, "stop_token_ids": [*range(300)]}, "No token"),
        (CHAT, {"tools": [{"type": "function"}]}, "not support 'tools'"),
        (CHAT, {"response_format": {"type": "json_object"}}, "not support 'response_format'"),
        (CHAT, {"messages": [USER | {"content": [IMAGE]}]}, "parts of the type 'text'"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"max_completion_tokens": 3}, "differ"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "cannot be named messages"),
        (EMBED, {"dimensions": 8}, "32 dimensions"),
        (EMBED, {"pooling": "cls"}, "Use mean pooling"),
        (EMBED, {"input": ["a"] * 2049}, "up to 2,048"),
        ("/v1/predictions", {"input": "a"}, "not a classifier"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_a_bad_field_gets_a_400_that_names_it(served, path, fields, message):
    status, answer = served.call(path, SOUND.get(path, {}) | fields)
    assert status == 400 and message in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_a_field_that_changes_nothing_is_taken(served):
    plain = SOUND[CHAT] | {"seed": 1}
    neutral = {"frequency_penalty": 0.0, "tools": [], "stop": None, "metadata": {"a": "b"}}
    expected = served.call(CHAT, plain)[1]["choices"]
    for body in plain | neutral, json.dumps(plain).encode("utf-8-sig"):
        assert served.call(CHAT, body)[1]["choices"] == expected


ANY_JSON = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 0.5, 10**30, 10**400, float("nan"), "", "a", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["1", "role", "content", "\ud800"]), inner, max_size=2)
    ),
    max_leaves=4,
)
BODIES = {COMPLETE: schemas.CompletionBody, CHAT: schemas.ChatBody, EMBED: schemas.EmbeddingBody}
FIELDS = [(path, name) for path, body in BODIES.items() for name in body.model_fields]


@settings(max_examples=400)
@given(st.sampled_from(FIELDS), ANY_JSON)
def test_no_value_of_any_field_makes_the_server_fail(served, field, value):
    assert served.call(field[0], SOUND[field[0]] | {field[1]: value})[0] in (200, 400, 404)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (COMPLETE, b"{", {}, 400),
        (COMPLETE, b"[]", {}, 400),
        (COMPLETE, b"\xff", {}, 400),
        (COMPLETE, b"[" * 10**5, {}, 400),
        (COMPLETE, SOUND[COMPLETE] | {"model": "other"}, {}, 404),
        (COMPLETE, None, {}, 405),
        ("/v1/absent", None, {}, 404),
        (COMPLETE, b"", {"Content-Length": MAX_BODY_BYTES + 1}, 413),
        (COMPLETE, (b" " * (1 << 20) for _ in range(17)), {}, 413),
        ("/health", None, {"Host": "example.invalid"}, 403),
        ("/health", None, {"Host": "localhost.example.invalid:80"}, 403),
        ("/health", None, {"Host": "example.invalid@localhost"}, 403),
        (COMPLETE, SOUND[COMPLETE], {"Origin": "http://example.invalid"}, 403),
        (COMPLETE, SOUND[COMPLETE], {"Origin": "http://localhost:1"}, 403),
        (COMPLETE, SOUND[COMPLETE], {"Origin": "null"}, 403),
        ("/health", None, {"Host": "LOCALHOST:1"}, 200),
        ("/health", None, {"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str | int | dict) else "",
)
def test_statuses(served, path, body, headers, status):
    found, answer = served.call(path, body, headers)
    assert found == status and (status == 200 or answer["error"]["message"])


def test_another_address_takes_any_host_but_needs_its_key(chatty):
    with serving(chatty.bundle, host="0.0.0.0", api_key="sesame") as served:
        host, key = {"Host": "example.invalid"}, {"Authorization": "Bearer sesame"}
        calls = host | key, host, host | key | {"Origin": "http://other.invalid"}
        assert [served.call(COMPLETE, SOUND[COMPLETE], own)[0] for own in calls] == [200, 401, 403]


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_row(chatty, turnstile):
    with serving(chatty.bundle, max_batch=2, max_queue=1) as served:

        def rows():
            return [served.metric(f"engram_requests_{state}") for state in ("running", "waiting")]

        assert served.call(COMPLETE, LONG | {"n": 4})[0] == 400
        clients = [served.start(COMPLETE, LONG | {"stream": s}) for s in (True, False, False)]
        wait_until(lambda: rows() == [0, 3])
        turnstile.release()
        wait_until(lambda: rows() == [2, 1])
        with pytest.raises(openai.RateLimitError) as refusal:
            served.complete("The")
        assert refusal.value.response.headers["retry-after"] == "1"
        for client in clients:
            client.close()
        wait_until(lambda: served.metric("engram_responses_total", status="499") == 3)
        turnstile.open()
        wait_until(lambda: rows() == [0, 0])
        assert turnstile.steps <= 3 and served.call(COMPLETE, LONG)[0] == 200


@contextmanager
def not_reading(served):
    """A client whose answer is far more than the sockets can hold."""
    body = json.dumps(LONG | {"n": 8, "logprobs": 20, "stream": True})
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        client.connect(("127.0.0.1", served.port))
        client.sendall((head + body).encode())
        yield


def test_a_client_that_stalls_holds_up_nobody_and_is_dropped(chatty, monkeypatch):
    with serving(chatty.bundle, max_batch=8, max_queue=0) as served:
        with not_reading(served):
            wait_until(lambda: served.metric("engram_generated_tokens_total"))
            wait_until(lambda: not served.metric("engram_requests_running"))
            assert served.call(COMPLETE, LONG | {"n": 8})[0] == 200
            assert served.metric("engram_responses_total", path=COMPLETE) == 1
            monkeypatch.setattr(guard, "CLIENT_SECONDS", 0.1)
            with not_reading(served):
                wait_until(lambda: served.metric("engram_responses_total", status="499"))
        assert served.call(COMPLETE, b"{", {"Content-Length": 9})[0] == 408


def test_bodies_share_one_budget(served, monkeypatch):
    monkeypatch.setattr(guard, "MAX_HELD_BYTES", 1000)
    padded = json.dumps(SOUND[COMPLETE]).ljust(600)
    with closing(served.start(COMPLETE, padded, {"Content-Length": 601})):
        wait_until(lambda: served.call(COMPLETE, padded)[0] == 429)
    wait_until(lambda: served.call(COMPLETE, padded)[0] == 200)


def test_overwritten_weights_make_the_server_unhealthy(chatty, tmp_path):
    weights = copy_of(chatty.bundle, tmp_path) / "model.onnx.data"
    with serving(weights.parent) as served:
        weights.write_bytes(bytes(weights.stat().st_size))
        status, answer = served.call(COMPLETE, SOUND[COMPLETE])
        assert status == 500 and str(tmp_path) not in str(answer)
        assert served.call("/health")[0] == 503


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--host", ""], "--api-key"),
        (["--api-key", ""], "not empty"),
        (["--api-key", "k", "--no-api-key"], "so was a key"),
        (["--ray-address", "localhost:1"], "needs --replicas"),
        (["--max-batch", 0], "max_batch must be"),
    ],
)
def test_unsafe_or_contrary_options_are_refused(cli, small, options, message):
    result = cli("serve", small.bundle, "--port", 0, *options)
    assert result.status == 2 and message in result.err


def test_a_port_in_use_is_named(cli, small, served):
    result = cli("serve", small.bundle, "--port", served.port)
    assert result.status == 2 and f"port {served.port}" in result.err


def test_the_command_needs_its_key_logs_no_prompt_and_finishes_on_sigterm(tmp_path):
    checkpoint(tmp_path / "source", max_seq_len=2048, alphabet={"A": 1, "C": 2})
    bundle = ed.export(tmp_path / "source", tmp_path / NAME, verify=False).path
    with command(bundle, "--threads", 1, **{API_KEY_VARIABLE: "sesame"}) as (process, port):
        served, child = Served(port, "sesame"), psutil.Process(process.pid)
        assert {c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"} == {
            "127.0.0.1"
        }
        assert not [region for region in child.memory_maps() if "libtorch" in region.path]
        assert served.call("/health")[0] == 200 and served.call("/metrics")[0] == 401
        with pytest.raises(openai.AuthenticationError):
            Served(port, "other").complete("AC")
        with pytest.raises(openai.BadRequestError):
            served.complete("ACCA secret")
        stream = served.complete("ACCA", max_tokens=1500, seed=0, stream=True)
        process.send_signal(signal.SIGTERM)
        with ed.load(bundle, "cpu") as model:
            expected = model.submit([1, 2, 2, 1], 1500, seed=0)
            assert "".join(chunk.choices[0].text for chunk in stream) == expected.result().text
        assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
