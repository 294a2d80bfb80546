"""Independent rows of cached decoding."""

import threading
from collections.abc import Callable
from typing import Self

import numpy as np

from engram_deploy.bundle.ports import HASH_ROWS, HIDDEN, LOGITS
from engram_deploy.errors import InputError
from engram_deploy.models.spec import DecoderSpec
from engram_deploy.runtimes.decoding.cache import Cache, StepOutput, overflow_error
from engram_deploy.runtimes.inputs import Rows, checked_rows, row_lengths, whole_number


class Batch:
    """Rows that each have their own history. Make one with `Model.batch`."""

    def __init__(self, cache: Cache, spec: DecoderSpec) -> None:
        self.max_length, self._spec = cache.max_length, spec
        self._cache: Cache | None = cache
        self._histories = cache.histories
        self._lock = threading.Lock()

    @property
    def lengths(self) -> list[int]:
        return [len(history) for history in self._histories]

    def feed(self, tokens: Rows) -> np.ndarray:
        """Appends ids to each row, and returns each row's last logits as `[rows, vocab]`.

        Rows may take any number of ids. One that takes none stays as it is, and gets zeros.
        """
        with self._lock:
            new = self._checked(tokens)
            if self._cache and (decoded := self._cache.try_decode(new)) is not None:
                return decoded
            logits = np.zeros((len(new), self._spec.vocab_size), np.float32)

            def take(step: StepOutput) -> None:
                if all(step.counts):
                    logits[step.rows.start : step.rows.stop] = step.values[:, 0]
                else:
                    fed = np.flatnonzero(step.counts)
                    logits[step.rows.start + fed] = step.values[fed, 0]

            self._run(new, LOGITS, False, take)
            return logits

    def feed_all(self, tokens: Rows) -> list[np.ndarray]:
        """Like `feed`, but returns the logits after every new id: `[ids, vocab]` for each row."""
        return self._collect(tokens, LOGITS, self._spec.vocab_size, np.float32)

    def feed_hidden(self, tokens: Rows) -> list[np.ndarray]:
        """Like `feed_all`, but returns the last hidden state, after the last norm: `[ids, dim]`."""
        if self._cache and not self._cache.ports.has(HIDDEN):
            raise InputError("This bundle's format has no hidden state. Export the model again.")
        return self._collect(tokens, HIDDEN, self._spec.dim, np.float32)

    def feed_hash_rows(self, tokens: Rows) -> list[np.ndarray]:
        """Like `feed_all`, but returns the table rows that the graph read: `[ids, all heads]`."""
        if (engram := self._spec.engram) is None:
            raise InputError("This model has no Engram layer, and so no hash.")
        return self._collect(tokens, HASH_ROWS, len(engram.layers) * engram.heads, np.int64)

    def rewind(self, row: int, length: int) -> None:
        """Keeps the first `length` ids of `row`. A length of 0 frees the row for reuse."""
        with self._lock:
            history = self._histories[whole_number(row, "row", 0, len(self._histories) - 1)]
            del history[whole_number(length, f"The length to keep of row {row}", 0, len(history)) :]

    def close(self) -> None:
        with self._lock:
            if self._cache:
                self._cache.close()
            self._cache = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect(
        self, tokens: Rows, output: str, size: int, dtype: type[np.generic]
    ) -> list[np.ndarray]:
        with self._lock:
            new = self._checked(tokens)
            results, done = [np.empty((len(ids), size), dtype) for ids in new], [0] * len(new)

            def take(step: StepOutput) -> None:
                for row, count, values in zip(step.rows, step.counts, step.values, strict=True):
                    results[row][done[row] : done[row] + count] = values[:count]
                    done[row] += count

            self._run(new, output, True, take)
            return results

    def _checked(self, tokens: Rows) -> list[list[int]]:
        if self._cache is None:
            raise InputError("This batch is closed.")
        counts = row_lengths(tokens)
        if len(counts) != len(self._histories):
            raise InputError(
                f"This batch has {len(self._histories)} rows, but ids were given for "
                f"{len(counts)}. Give [] for a row that takes none."
            )
        for row, history in enumerate(self._histories):
            if len(history) + counts[row] > self.max_length:
                raise InputError(
                    f"The context of row {row} is full: it holds {len(history):,} of "
                    f"{self.max_length:,} tokens and cannot take {counts[row]:,} more. "
                    "Rewind the row to make room."
                )
        return checked_rows(tokens, self._spec.vocab_size)

    def _run(
        self,
        new: list[list[int]],
        output: str,
        every_position: bool,
        take: Callable[[StepOutput], None],
    ) -> None:
        """Feeds all of `new`, or leaves every row as it was."""
        assert self._cache is not None
        before = self.lengths
        try:
            for step in self._cache.feed(new, output, every_position):
                if step.failed:
                    raise overflow_error()
                take(step)
        except BaseException:
            for history, length in zip(self._histories, before, strict=True):
                del history[length:]
            raise
