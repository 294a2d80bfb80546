"""What the scheduler and the sampler add to the model's steps."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import engram_deploy as ed
from benchmarks.models import checkpoint
from benchmarks.run import SMOL, Run
from engram_deploy.bench.timing import SETTLE_SECONDS, Rate

_PROMPT_TOKENS, _NEW_TOKENS = 8, 128
_SAMPLED: dict[str, Any] = {"top_k": 40, "top_p": 0.9, "seed": 0}
Job = Callable[[], object]


def scheduler(run: Run) -> None:
    music, smol, rounds = run.load(checkpoint("music", run.work)), run.load(SMOL), 3 * run.rounds
    cases = [
        ("`music`, 1 row, greedy", music, 1, {}),
        ("`music`, 1 row, top-k and top-p", music, 1, _SAMPLED),
        ("`music`, 32 rows, top-k and top-p", music, 32, _SAMPLED),
        ("SmolLM2-135M, 16 rows, top-k and top-p", smol, 16, _SAMPLED),
    ]
    rows = []
    for label, model, count, options in cases:
        jobs = _jobs(model, count, options | {"speculate": False, "stop_ids": []})
        bare, *others = _rates(jobs, count * _NEW_TOKENS, run.rounds if model is smol else rounds)
        rows.append((label, bare, *(rate.over(bare) for rate in others)))
    header = ["", "Bare `feed`, tokens a second", "`generate`", "`submit`, a thread for each row"]
    run.table(f"As a share of bare `feed`, over {rounds} rounds for `music`:", header, rows)


def _jobs(model: ed.Model, rows: int, options: dict[str, Any]) -> list[Job]:
    """The same steps three ways. Each call has new prompts, so that none finds them cached."""
    rng, batch = np.random.default_rng(0), model.batch(rows, _PROMPT_TOKENS + _NEW_TOKENS)
    steps = rng.integers(model.vocab_size, size=(_NEW_TOKENS - 1, rows, 1))

    def prompts() -> np.ndarray:
        return rng.integers(model.vocab_size, size=(rows, _PROMPT_TOKENS))

    def bare() -> None:
        for row in range(rows):
            batch.rewind(row, 0)
        for ids in (prompts(), *steps):
            batch.feed(ids)

    def threads() -> None:
        with ThreadPoolExecutor(rows) as pool:
            list(
                pool.map(lambda ids: model.submit(ids, _NEW_TOKENS, **options).result(), prompts())
            )

    return [bare, lambda: model.generate(prompts(), _NEW_TOKENS, **options), threads]


def _rates(jobs: list[Job], tokens: int, rounds: int) -> list[Rate]:
    """The jobs take turns, after a round that warms up."""

    def rate(job: Job) -> float:
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        job()
        return tokens / (time.perf_counter() - start)

    samples = [[rate(job) for job in jobs] for _ in range(rounds + 1)]
    return [Rate.of(list(column)) for column in zip(*samples[1:], strict=True)]
