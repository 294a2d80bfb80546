"""Cutting records into overlapping windows, and running those in batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from engram_deploy.genomics.fasta import Record
from engram_deploy.genomics.tokens import RecordTokenizer
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.text.codec import NO_TOKENS, Tokens

_BATCH_TOKENS = 8192  # bounds the state; a single window may be longer
_BATCH_LOGITS = 1 << 23


@dataclass(frozen=True)
class Window:
    name: str
    tokens: Tokens
    first: int  # the first token to score; those before it are context
    length: int | None  # the record's letters, on its last window


def windows(record: Record, tokenizer: RecordTokenizer, size: int) -> Iterator[Window]:
    """Each later window of a stretch starts half a window on, and scores only what is new."""
    stride, held, first, current = size // 2, NO_TOKENS, 1, 0
    for stretch, piece in tokenizer.tokens(record):
        if stretch != current:
            if len(held) > first:
                yield Window(record.name, held, first, None)
            held, first, current = NO_TOKENS, 1, stretch
        held += piece
        while len(held) > size:
            yield Window(record.name, held[:size], first, None)
            held, first = held[stride:], size - stride
    yield Window(record.name, held, first, tokenizer.length)


def scored(model: Model, waiting: Iterable[Window]) -> Iterator[tuple[Window, np.ndarray]]:
    """Each window, in order, with the log-probability of each token that it scores."""
    for group in _groups(waiting, model.rows_at_once):
        yield from zip(group, _log_probabilities(model, group), strict=True)


def _groups(waiting: Iterable[Window], most: int) -> Iterator[list[Window]]:
    group: list[Window] = []
    for window in waiting:
        longest = max(len(member.tokens) for member in (*group, window))
        if group and (len(group) == most or (len(group) + 1) * longest > _BATCH_TOKENS):
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def _log_probabilities(model: Model, group: list[Window]) -> list[np.ndarray]:
    # The logits after token t score token t + 1, so the last token is never fed.
    inputs = [window.tokens.ids[window.first - 1 : -1] for window in group]
    targets = [window.tokens.ids[window.first :] for window in group]
    values = [np.empty(len(ids)) for ids in targets]
    step = max(1, _BATCH_LOGITS // (len(group) * model.vocab_size))
    with model.batch(len(group), max(1, *(len(window.tokens) for window in group))) as batch:
        batch.feed([window.tokens.ids[: window.first - 1] for window in group])
        for start in range(0, max(map(len, inputs)), step):
            part = slice(start, start + step)
            for row, logits in enumerate(batch.feed_all([ids[part] for ids in inputs])):
                logits -= logits.max(-1, keepdims=True)
                chosen = logits[np.arange(len(logits)), targets[row][part]]
                values[row][part] = chosen - np.log(np.exp(logits).sum(-1, dtype=np.float64))
    return values
