"""How much likelier a model finds a changed window than the original one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from engram_deploy.genomics.likelihoods import causal_row, masked_row
from engram_deploy.runtimes.batching import Row


class Change(NamedTuple):
    ids: np.ndarray
    shared: int  # how many of them it starts with that the original does


class Comparison:
    """The rows that tell how much likelier each of some changes is than the original ids.

    A masked model has one pass for all changes of a token. A causal one runs what they all start
    with once, and gives the ratio of the likelihoods of the rest.
    """

    def __init__(
        self, original: np.ndarray, changes: Sequence[Change], mask_id: int | None
    ) -> None:
        self._count, self._is_masked = len(changes), mask_id is not None
        self.rows: list[Row] = []
        by_start: dict[int, list[int]] = {}
        for index, (ids, shared) in enumerate(changes):
            if not shared == len(ids) == len(original):
                by_start.setdefault(shared, []).append(index)
        self._groups = list(by_start.values())
        self._has_rows: list[list[bool]] = []  # a causal window may end where the others go on
        for shared, indices in by_start.items():
            choices = [original, *(changes[index].ids for index in indices)]
            if self._is_masked:
                self.rows.append(
                    masked_row(original, shared, mask_id, [x[shared] for x in choices])
                )
                continue
            first = max(shared, 1)  # nothing predicts the first token
            self._has_rows.append([len(ids) > first for ids in choices])
            scored = (ids for ids in choices if len(ids) > first)
            self.rows += [causal_row(ids, first, i > 0) for i, ids in enumerate(scored)]

    def differences(self, results: Iterator[np.ndarray]) -> list[float]:
        """For each change. It takes the results of its own rows."""
        found = [0.0] * self._count
        for group, indices in enumerate(self._groups):
            if self._is_masked:
                original, *others = next(results)[0].tolist()
            else:
                original, *others = (
                    float(next(results).sum(dtype=np.float64)) if has_row else 0.0
                    for has_row in self._has_rows[group]
                )
            for index, value in zip(indices, others, strict=True):
                found[index] = value - original
        return found
