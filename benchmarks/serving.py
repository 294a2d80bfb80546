"""What HTTP adds to the library's own calls, and how prompts share the server."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import engram_deploy as ed
from benchmarks.models import checkpoint
from benchmarks.prompts import passage
from benchmarks.run import SMOL, Run
from benchmarks.servers import COMPLETIONS, EMBEDDINGS, Server, ours
from engram_deploy.bench.timing import SETTLE_SECONDS, Rate
from engram_deploy.genomics.embedding import pooled_output
from engram_deploy.runtimes.batching import Mean, Row

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
_PROMPT_TOKENS, _NEW_TOKENS = 32, 128
_UNTIL_STREAMING_SECONDS = 3


def serving(run: Run) -> None:
    rng, rows = random.Random(0), []
    for label, source in ("SmolLM2-135M", SMOL), ("`music`", checkpoint("music", run.work)):
        with run.load(source) as model, ours(model.bundle.path, run.threads) as server:
            for clients in 1, 16:
                rates = _generation(run, model, server, clients, rng)
                rows += [(f"{label}, {clients} at once, {how}", *own) for how, own in rates.items()]
            if source == SMOL:
                sharing = _sharing(run, model, rng)
    with run.load(MINI_LM) as model, ours(model.bundle.path, run.threads) as server:
        for clients in 1, 16:
            rates = _embedding(run, model, server, clients, rng)
            rows += [(f"MiniLM, {clients} at once, {how}", *own) for how, own in rates.items()]
    header = ["", "In Python, tokens a second", "Over HTTP, as a share of that"]
    run.table("Each client's answer was checked against Python's.", header, rows)
    run.say(sharing)


def _timed(job: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    time.sleep(SETTLE_SECONDS)
    start, result = time.perf_counter(), job(*arguments)
    return time.perf_counter() - start, result


def _from_clients(ask: Callable[[Any], Any], items: Sequence[Any], clients: int) -> list[Any]:
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, items))


def _prompt(model: ed.Model, rng: random.Random, length: int) -> list[int]:
    if model.codec is None:
        return rng.choices(range(model.vocab_size), k=length)
    return model.encode(passage(rng, length))[:length]


def _body(prompt: list[int], count: int = _NEW_TOKENS) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}


def _compared(samples: list[tuple[float, float]]) -> tuple[Rate, Rate]:
    """The first round only warms up."""
    direct, served = (Rate.of(list(column)) for column in zip(*samples[1:], strict=True))
    return direct, served.over(direct)


def _generation(
    run: Run, model: ed.Model, server: Server, clients: int, rng: random.Random
) -> dict[str, tuple[Rate, Rate]]:
    def generate(prompts: list[list[int]]) -> list[list[int]]:
        return model.generate(prompts, _NEW_TOKENS, stop_ids=[])

    asks = {
        "streamed": lambda prompt: server.stream(COMPLETIONS, _body(prompt)).text,
        "whole": lambda prompt: server.call(COMPLETIONS, _body(prompt))["choices"][0]["text"],
    }
    samples: dict[str, list[tuple[float, float]]] = {how: [] for how in asks}
    for _ in range(run.rounds + 1):
        for how, ask in asks.items():
            prompts = [_prompt(model, rng, _PROMPT_TOKENS) for _ in range(clients)]
            direct, ids = _timed(generate, prompts)
            served, texts = _timed(_from_clients, ask, prompts, clients)
            write = model.decode if model.codec else lambda own: "".join(f"<{i}>" for i in own)
            if texts != list(map(write, ids)):
                raise RuntimeError("The server's texts are not those of `generate`.")
            samples[how].append((clients * _NEW_TOKENS / direct, clients * _NEW_TOKENS / served))
    return {how: _compared(own) for how, own in samples.items()}


def _embedding(
    run: Run, model: ed.Model, server: Server, clients: int, rng: random.Random
) -> dict[str, tuple[Rate, Rate]]:
    """Python has all the texts at once, and each request has one."""

    def directly(texts: list[str]) -> list[np.ndarray]:
        rows = [Row(np.array(ids), range(1, len(ids) - 1)) for ids in map(model.encode, texts)]
        means = dict(model.run_rows(rows, Mean(pooled_output(model, "mean")[0])))
        return [means[index] for index in range(len(rows))]

    def ask(text: str) -> list[float]:
        return list(server.call(EMBEDDINGS, {"input": text})["data"][0]["embedding"])

    samples: dict[str, list[tuple[float, float]]] = {}
    for words in [10, 200] * (run.rounds + 1):
        texts = [passage(rng, words) for _ in range(64)]
        tokens = sum(len(model.encode(text)) for text in texts)
        direct, expected = _timed(directly, texts)
        served, vectors = _timed(_from_clients, ask, texts, clients)
        np.testing.assert_allclose(vectors, expected, atol=1e-4)
        samples.setdefault(f"{words} words", []).append((tokens / direct, tokens / served))
    return {how: _compared(own) for how, own in samples.items()}


def _sharing(run: Run, model: ed.Model, rng: random.Random) -> str:
    """Each round has a new server, whose cache has yet to grow and to touch its memory."""
    chunk = model.limits.max_chunk
    cold, warm, stalls, chunks = (list[float]() for _ in range(4))
    for _ in range(run.rounds):
        prefix, long = _prompt(model, rng, 1000), _prompt(model, rng, 2000)
        with ours(model.bundle.path, run.threads) as server, ThreadPoolExecutor(8) as pool:
            bodies = [_body(_prompt(model, rng, 100), _NEW_TOKENS) for _ in range(8)]
            streams = [pool.submit(server.stream, COMPLETIONS, own) for own in bodies]
            time.sleep(_UNTIL_STREAMING_SECONDS)
            server.call(COMPLETIONS, _body(long, 1))
            stalls.append(max(np.diff(stream.result().times[1:]).max() for stream in streams))
            for times in cold, warm:
                asked = _body(prefix + _prompt(model, rng, 20), 1)
                times.append(_timed(server.call, COMPLETIONS, asked)[0])
        with model.batch(1, len(long)) as batch:  # its dearest chunk is the last whole one
            end = len(long) // chunk * chunk
            batch.feed([long[: end - chunk]])
            chunks.append(_timed(batch.feed, [long[end - chunk : end]])[0])
    median = statistics.median
    return (
        f"With 1,000 of 1,020 tokens cached, SmolLM2's first token comes "
        f"{Rate.of(cold).over(Rate.of(warm))} times as soon: in {median(warm):.3f} s, not "
        f"{median(cold):.2f} s. While a prompt of 2,000 tokens goes in, the longest pause of eight "
        f"streams is {median(stalls):.2f} s, or {Rate.of(stalls).over(Rate.of(chunks))} times what "
        "its dearest chunk takes alone."
    )
