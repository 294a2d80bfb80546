"""Running rows of any lengths in batches, so that each gets just what it would get alone.

Engram ignores padding masks. So an encoder's batch holds rows of one length, and none is padded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from engram_deploy.bundle.ports import HIDDEN, LOGITS
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.decoding.cache import overflow_error

Item = TypeVar("Item")
BATCH_LOGITS = 1 << 23
_CPU_TOKENS, _GPU_TOKENS = 2048, 16384  # more would no longer fit a CPU's cache
_NEARBY = 32  # rows that ask for positions this close are computed at all of them
_SORTED_TOKENS, _SORTED_ROWS = 1 << 16, 2048  # among which rows of equal length are looked for


@dataclass(frozen=True)
class Row:
    ids: np.ndarray
    positions: range  # of an output that has an entry for each token


def groups(
    items: Iterable[Item],
    tokens: Callable[[Item], int],
    most_tokens: int = _SORTED_TOKENS,
    most_items: int = _SORTED_ROWS,
) -> Iterator[list[Item]]:
    """Consecutive items. A group's count times its longest is within bounds, unless it is 1."""
    group: list[Item] = []
    longest = 0
    for item in items:
        longest = max(longest, size := tokens(item))
        if group and (len(group) == most_items or (len(group) + 1) * longest > most_tokens):
            yield group
            group, longest = [], size
        group.append(item)
    if group:
        yield group


def batch_tokens(model: Model) -> int:
    return _CPU_TOKENS if model.backend == "cpu" else _GPU_TOKENS


def run_rows(model: Model, rows: Sequence[Row], output: str) -> Iterator[tuple[int, np.ndarray]]:
    """Each row's index and its `output`, in no particular order."""
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        alike[len(row.ids), row.positions.start // _NEARBY].append(index)
    for (length, _), indices in alike.items():
        count = min(model.rows_at_once, batch_tokens(model) // length)
        if output == LOGITS:
            count = min(count, BATCH_LOGITS // (min(length, _NEARBY) * model.vocab_size))
        for start in range(0, len(indices), max(1, count)):
            batch = indices[start : start + max(1, count)]
            yield from zip(batch, _run(model, [rows[i] for i in batch], output), strict=True)


def _run(model: Model, rows: list[Row], output: str) -> list[np.ndarray]:
    ids, described = np.stack([row.ids for row in rows]), model.bundle.manifest.model
    start = min(row.positions.start for row in rows)
    values: list[np.ndarray] | np.ndarray
    if described.kind == "decoder":
        assert output == HIDDEN
        with model.open_batch(*ids.shape) as batch:
            values, start = batch.feed_hidden(ids), 0
    else:
        asked = range(start, max(row.positions.stop for row in rows))
        values = model.outputs_at(asked, ids, names=[output])[output]
        if not np.isfinite(values).all():
            raise overflow_error()
        if (port := described.output(output)) and port.shape[1:2] != ("length",):
            return list(values)
    return [
        own[row.positions.start - start : row.positions.stop - start]
        for row, own in zip(rows, values, strict=True)
    ]
