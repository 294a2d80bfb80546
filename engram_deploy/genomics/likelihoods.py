"""The log-probabilities of tokens: each given those before it, or given all the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from engram_deploy.bundle.ports import LOGITS
from engram_deploy.genomics.batches import BATCH_LOGITS, Row, groups, run_rows
from engram_deploy.genomics.runners import Runner, mapped
from engram_deploy.genomics.windows import Window, framed
from engram_deploy.runtimes import Batch, Model
from engram_deploy.runtimes.decoding.logprobs import log_probabilities

_CACHED_TOKENS = 8192  # bounds a batch's state; a single window may be longer
_MASKED_TOKENS = 1 << 18  # bounds the masked copies of a window that are held at once

# Each window, in order, with the log-probability of each of its own tokens. NaN marks no score.
Scored = Iterator[tuple[Window, np.ndarray]]


def causal_scores(
    model: Runner, windows: Iterable[Window], finish: Callable[[int], None]
) -> Scored:
    tasks = (
        (group, [(window.tokens.ids, window.own.start) for window in group])
        for group in groups(windows, lambda w: len(w.tokens), _CACHED_TOKENS, model.rows_at_once)
    )
    for group, values in mapped(model, _given_those_before, tasks):
        finish(sum(window.tokens[window.own].letters for window in group))
        yield from zip(group, values, strict=True)


def _given_those_before(model: Model, rows: list[tuple[np.ndarray, int]]) -> list[np.ndarray]:
    """Each row is its ids, and the first of them to score."""
    with model.batch(len(rows), max(1, *(len(ids) for ids, _ in rows))) as batch:
        batch.feed([ids[: first - 1] for ids, first in rows])
        return _after_the_first(batch, [ids[first - 1 :] for ids, first in rows], model.vocab_size)


def masked_scores(
    model: Runner, windows: Iterable[Window], finish: Callable[[int], None]
) -> Scored:
    """Each token is masked in a pass of its own. An unknown one is only context."""
    codec = model.text_codec()
    shift = len(codec.start_ids)

    def tasks() -> Iterator[tuple[tuple[Window, np.ndarray, bool], tuple[np.ndarray, list[int]]]]:
        for window in windows:
            ids, values = framed(codec, window.tokens.ids), np.full(len(window.tokens), np.nan)
            places = range(len(window.tokens))[window.own]
            known = (shift + p for p in places if window.tokens.ids[p] != codec.unknown_id)
            parts = list(groups(known, lambda _: 1, _MASKED_TOKENS // max(1, len(ids)))) or [[]]
            for positions in parts:
                yield (window, values, positions is parts[-1]), (ids, positions)

    for (window, values, is_last), scored in mapped(model, _given_the_others, tasks()):
        for position, value in scored:
            place = position - shift
            values[place] = value
            finish(window.tokens[place : place + 1].letters)
        if is_last:
            yield window, values[window.own]


def _given_the_others(
    model: Model, task: tuple[np.ndarray, list[int]]
) -> Iterator[tuple[int, float]]:
    """Each of these positions of the ids, and the log-probability of the id that is there."""
    ids, positions = task
    for index, logits in run_rows(model, [masked(model, ids, p) for p in positions], LOGITS):
        position = positions[index]
        yield position, float(log_probabilities(logits, ids[[position], None])[0, 0])


def masked(model: Model, ids: np.ndarray, position: int) -> Row:
    hidden = ids.copy()
    hidden[position] = model.bundle.manifest.model.head.mask_id
    return Row(hidden, range(position, position + 1))


def likelihood_ratios(model: Model, choices: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    """For each list of rows: the log-likelihood of each, less that of the first.

    What the rows of a list start with is the same in each, and is run once.
    """
    ratios: list[np.ndarray] = []
    for group in groups(
        choices, lambda rows: max(map(len, rows)), _CACHED_TOKENS, model.rows_at_once
    ):
        # The logits after the last shared token score the first that differs.
        shared = [max(0, shared_length(rows) - 1) for rows in group]
        totals = np.zeros((len(group), max(map(len, group))))
        with model.batch(len(group), max(len(ids) for rows in group for ids in rows)) as batch:
            batch.feed([rows[0][:count] for rows, count in zip(group, shared, strict=True)])
            for choice in range(totals.shape[1]):
                rests = []
                for row, (rows, count) in enumerate(zip(group, shared, strict=True)):
                    batch.rewind(row, count)
                    rests.append(rows[choice][count:] if choice < len(rows) else rows[0][:0])
                totals[:, choice] = list(
                    map(np.sum, _after_the_first(batch, rests, model.vocab_size))
                )
        ratios += [own[: len(rows)] - own[0] for own, rows in zip(totals, group, strict=True)]
    return ratios


def shared_length(rows: Sequence[np.ndarray]) -> int:
    """How many ids all rows start with."""
    shortest = min(map(len, rows))
    starts = np.array([ids[:shortest] for ids in rows])
    return int(np.flatnonzero((starts != starts[0]).any(0)).min(initial=shortest))


def _after_the_first(batch: Batch, rows: list[np.ndarray], vocab_size: int) -> list[np.ndarray]:
    """The logits after token t score token t + 1, so the last token is never fed."""
    values = [np.empty(max(0, len(ids) - 1)) for ids in rows]
    step = max(1, BATCH_LOGITS // (len(rows) * vocab_size))
    for start in range(0, max(map(len, values)), step):
        part = slice(start, start + step)
        for row, logits in enumerate(batch.feed_all([ids[:-1][part] for ids in rows])):
            values[row][part] = log_probabilities(logits, rows[row][1:][part, None])[:, 0]
    return values
