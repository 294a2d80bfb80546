"""The log-probabilities of tokens: each given those before it, or given all the others."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from engram_deploy.genomics.runners import Runner, in_order, run_tasks, task_groups
from engram_deploy.genomics.windows import Window, framed
from engram_deploy.runtimes.batching import LogProbabilities, Row

_CPU_TOKENS = 8192  # of a causal model's task
_MASKED_TOKENS = 1 << 18  # bounds the masked copies of windows that are held at once

# Each window, in order, with the log-probability of each of its own tokens. NaN marks no score.
Scored = Iterator[tuple[Window, np.ndarray]]


def causal_scores(
    model: Runner, windows: Iterable[Window], finish: Callable[[int], None]
) -> Scored:
    def task(group: list[Window]) -> tuple[list[Window], list[Row]]:
        return group, [causal_row(w.tokens.ids, w.own.start) for w in group if w.has_tokens]

    tasks = map(task, task_groups(model, windows, lambda w: len(w.tokens), _CPU_TOKENS))
    for group, found in run_tasks(model, tasks, LogProbabilities()):
        results = in_order(found)
        finish(sum(window.letters for window in group))
        for window in group:
            yield (
                window,
                next(results)[:, 0].astype(np.float64) if window.has_tokens else np.empty(0),
            )


def masked_scores(
    model: Runner, windows: Iterable[Window], finish: Callable[[int], None]
) -> Scored:
    """Each token is masked in a pass of its own. An unknown one is only context."""
    codec, mask_id = model.text_codec(), model.bundle.manifest.model.head.mask_id
    shift = len(codec.start_ids)

    def passes() -> Iterator[tuple[Window, np.ndarray, int, Row | None]]:
        """A window with its scores, and a token's place and row. The last has no row."""
        for window in windows:
            own, values = window.tokens.ids, np.full(len(window.tokens), np.nan)
            ids = framed(codec, own)
            for place in range(len(own))[window.own]:
                if own[place] != codec.unknown_id:
                    yield (
                        window,
                        values,
                        place,
                        masked_row(ids, shift + place, mask_id, [own[place]]),
                    )
            yield window, values, 0, None

    parts = task_groups(model, passes(), lambda entry: len(entry[1]), _MASKED_TOKENS)
    tasks = ((part, [row for *_, row in part if row]) for part in parts)
    for part, found in run_tasks(model, tasks, LogProbabilities()):
        scored = [entry for entry in part if entry[-1]]
        for index, logprob in found:
            window, values, place, _ = scored[index]
            values[place] = logprob.item()
            finish(window.tokens.spans.item(place, 1) - window.tokens.spans.item(place, 0))
        yield from ((window, values[window.own]) for window, values, _, row in part if not row)


def causal_row(ids: np.ndarray, first: int, forks: bool = False) -> Row:
    """Scores the ids from `first` on. Each token's logits score the next, so one is not fed."""
    return Row(ids[:-1], range(first - 1, len(ids) - 1), ids[first:, None], forks)


def masked_row(ids: np.ndarray, position: int, mask_id: int | None, targets: list[int]) -> Row:
    hidden = ids.copy()
    hidden[position] = mask_id
    return Row(hidden, range(position, position + 1), np.array([targets]))
