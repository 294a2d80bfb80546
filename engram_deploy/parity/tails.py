"""A GPU's jobs and tokens go through the bundle's tails, so those are checked too."""

import numpy as np

from engram_deploy.bundle.ports import LOGITS
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.batching import LogProbabilities, Mean, Output, Row
from engram_deploy.runtimes.batching.results import Share
from engram_deploy.runtimes.self_check import choice_problem, relative_error

_BOUND = 1e-3  # both sides start from the same values, so only fp32 sums differ


def tail_problems(model: Model) -> list[str]:
    """Against the host's arithmetic on the backend's own outputs, which the cases have checked."""
    described, results = model.bundle.manifest.model, list[Output]()
    if described.kind == "encoder" and any(p.default is None for p in described.inputs[1:]):
        return []  # no job can run it
    if "pool" in model.tails and described.hidden_state:
        results.append(Mean(described.hidden_state[0]))
    if "pick" in model.tails:
        results.append(LogProbabilities(LOGITS))
    rng, longest = np.random.default_rng(0), min(40, model.max_length, model.limits.max_step or 40)
    rows = []
    for length in longest, -(-longest // 2), 1:
        ids = rng.integers(model.vocab_size, size=(length, 3))
        rows.append(Row(ids[:, 0], range(length // 3, length), ids[length // 3 :, 1:]))
    problems = []
    for result in results:
        whole, found = (
            dict(model.run_rows(rows, asked)) for asked in (Output(result.name), result)
        )
        for index, row in enumerate(rows):
            true = result.on_host(whole[index], Share(row, slice(None), slice(None)))
            if not relative_error(found[index].reshape(1, -1), true.reshape(1, -1)) <= _BOUND:
                problems.append(f"The tail `{result.tail}` does not give what its input does.")
                break
    return problems + list(filter(None, [choice_problem(model)]))
