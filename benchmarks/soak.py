"""Ten minutes of mixed load, with bad requests and clients that leave. Every answer is checked."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

import engram_deploy as ed
from benchmarks.prompts import passage
from benchmarks.run import SMOL, Run, megabytes
from benchmarks.servers import CHAT, COMPLETIONS, EMBEDDINGS, Refused, Server, ours

SECONDS, CLIENTS, READINGS = 600, 24, 10
_BAD: list[tuple[Any, int]] = [
    (b"{", 400),
    ({"prompt": "a", "frequency_penalty": 1}, 400),
    ({"prompt": [10**9]}, 400),
    ({"prompt": "a", "max_tokens": 10**6}, 400),
    ({"prompt": "a " * 10**6}, 400),
    ({"prompt": "a", "model": "other"}, 404),
    (b" " * (17 << 20), 413),
]


@dataclass(frozen=True)
class Case:
    path: str
    body: dict[str, Any]
    text: str  # what it gives alone


def soak(run: Run) -> None:
    with run.load(SMOL) as model:
        cases, bundle = _cases(model), model.bundle.path
    # The queue is short enough to fill, and the cache small enough to turn over.
    options = "--max-batch", 16, "--max-queue", 4, "--prefix-cache-mb", 256
    with ours(bundle, run.threads, *options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        vector = server.call(EMBEDDINGS, {"input": "A cat."})["data"][0]["embedding"]
        end, process, sizes = time.monotonic() + SECONDS, psutil.Process(server.pid), []
        clients = [pool.submit(_client, server, cases, vector, n, end) for n in range(CLIENTS)]
        for _ in range(READINGS):
            time.sleep(SECONDS / READINGS)
            sizes.append(megabytes(process.memory_info().rss))
        outcomes = sum((client.result() for client in clients), Counter[str]())
        with server.request("/metrics") as response:
            lines = response.read().decode().splitlines()
    run.table(
        f"{CLIENTS} clients for {SECONDS} s:", ["Outcome", "Requests"], outcomes.most_common()
    )
    run.say(f"Resident memory, each {SECONDS // READINGS} s: {', '.join(sizes)}.")
    run.say("\n".join(x for x in lines if x.startswith(("engram_requests", "engram_responses_t"))))


def _cases(model: ed.Model) -> list[Case]:
    rng, cases = random.Random(0), []
    stems = ["", passage(rng, 40), passage(rng, 150)]
    for seed in range(48):
        text, count = f"{rng.choice(stems)} {passage(rng, 12)}", rng.choice([1, 8, 24, 48])
        options: dict[str, Any] = {"temperature": seed % 2 * 0.7, "top_k": 20, "seed": seed}
        messages = [{"role": "user", "content": text}]
        if rng.random() < 0.5:
            path, asked, prompt = (
                CHAT,
                dict[str, Any](messages=messages),
                model.encode_chat(messages),
            )
        else:
            path, asked, prompt = COMPLETIONS, {"prompt": text}, model.encode(text)
        expected = model.submit(prompt, count, **options).result().text or ""
        cases.append(Case(path, asked | options | {"max_tokens": count}, expected))
    return cases


def _client(
    server: Server, cases: list[Case], vector: list[float], seed: int, end: float
) -> Counter[str]:
    rng, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        try:
            outcomes[_act(server, rng.choice(cases), vector, rng)] += 1
        except Refused as refusal:
            outcomes["queue full, 429" if refusal.args[0] == 429 else f"FAILED {refusal}"] += 1
            time.sleep(0.5)
    return outcomes


def _act(server: Server, case: Case, vector: list[float], rng: random.Random) -> str:
    kind = rng.choices(["streamed", "whole", "left", "bad", "embedded"], [8, 6, 3, 3, 1])[0]
    if kind == "streamed":
        right = server.stream(case.path, case.body).text == case.text
    elif kind == "whole":
        (choice,) = server.call(case.path, case.body)["choices"]
        right = (choice["text"] if "text" in choice else choice["message"]["content"]) == case.text
    elif kind == "left":
        with server.request(case.path, case.body | {"stream": True, "max_tokens": 300}) as response:
            right = response.readline().startswith(b"data: ")
    elif kind == "embedded":
        (entry,) = server.call(EMBEDDINGS, {"input": "A cat."})["data"]
        right = np.allclose(entry["embedding"], vector, atol=1e-4)
    else:
        body, status = rng.choice(_BAD)
        try:
            right = not server.call(COMPLETIONS, body)
        except Refused as refusal:
            if not (right := refusal.args[0] == status):
                raise
    return f"{kind}, {'as expected' if right else 'WRONG'}"
