"""The state of some rows, and the ids that it was made from."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from engram_deploy.bundle.host_tables import HostTables
from engram_deploy.bundle.manifest import Decoder
from engram_deploy.bundle.ports import LOGITS, TOP_LOGITS, TOP_SUMS
from engram_deploy.bundle.tails import CHOSEN, LOGPROBS, NEXT, TailName
from engram_deploy.errors import BackendError
from engram_deploy.runtimes.backends.base import Arrays, Backend, Call
from engram_deploy.runtimes.decoding.planning import Group, plan
from engram_deploy.runtimes.decoding.steps import InputWriter, StepRunner


class StepOutput(NamedTuple):
    """Valid until the next step. A count of 0 marks a row that took no tokens in it."""

    rows: range
    counts: list[int]
    values: np.ndarray  # [rows, positions, ...]
    call: Call
    failed: bool = False  # the step's one row gave NaN or infinity, and was left as it was


def overflow_error() -> BackendError:
    return BackendError(
        "The model gave NaN or infinite logits. If the bundle is fp16, an activation "
        "overflowed: export in bf16 or fp32. Otherwise run `engram-deploy verify`."
    )


class Cache:
    """State is indexed by position, so a row's state is defined by its history alone.

    That is why rewinding a row only shortens a list. It is for one thread at a time.
    """

    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        tables: HostTables | None,
        rows: int,
        max_length: int,
    ) -> None:
        self.max_length, self._limits = max_length, backend.limits
        if not decoder.decodes:  # later tokens change earlier ones: no chunks, and no padding
            self._limits = dataclasses.replace(backend.limits, max_chunk=max_length, step_cost=0)
        capacity = decoder.capacity or max_length
        self.ports = backend.ports
        self._state = backend.allocate(rows, capacity)
        self._writer = InputWriter(decoder.engram, tables)
        self._runner = StepRunner(backend, self._state, capacity, self._writer)
        self.histories: list[list[int]] = [[] for _ in range(rows)]

    def feed(
        self, tokens: list[list[int]], output: str, every_position: bool = False
    ) -> Iterator[StepOutput]:
        """Appends `tokens` to the first rows, in as many steps as that takes."""
        counts = list(map(len, tokens))
        groups: Iterable[Group]
        if self._one_token_each(tokens):
            groups = [(range(len(counts)), counts)]  # a plan would be a tenth of a small step
        else:
            lengths = list(map(len, self.histories[: len(counts)]))
            groups = plan(lengths, counts, self.max_length, self._limits)
        done = [0] * len(counts)
        for rows, takes in groups:
            chunks = tokens[rows.start : rows.stop]
            if takes is not counts:
                for index, (row, take) in enumerate(zip(rows, takes, strict=True)):
                    chunks[index] = chunks[index][done[row] : done[row] + take]
                    done[row] += take
                    self.expect(tokens[row], done[row])
            result, spoilt = self._step(rows, chunks, output, every_position)
            yield result
            for row in spoilt:
                # Masked attention turns a NaN anywhere in the row's cache into NaN logits. One may
                # be left from padding, a wrong guess or an earlier failure, so try again without.
                self._state.clear_row(row, len(self.histories[row]))
                chunk = chunks[row - rows.start]
                result, again = self._step(range(row, row + 1), [chunk], output, every_position)
                yield result._replace(failed=bool(again))

    def expect(self, ids: list[int], start: int) -> None:
        """Says that the ids from `start` on will be fed after the next step."""
        self._writer.expect(ids, start, self._limits.max_chunk)

    def try_decode(self, tokens: list[list[int]]) -> np.ndarray | None:
        """A quicker `feed` of one token to every row, for when nothing goes wrong.

        Returns `[rows, vocab]` logits, or else None, and then no row has changed.
        """
        if not self._one_token_each(tokens):
            return None
        _, logits = self._runner.run(range(len(tokens)), self.histories, tokens, LOGITS, False)
        if not _finite(logits):
            return None
        for history, ids in zip(self.histories, tokens, strict=True):
            history += ids
        return logits[:, 0].copy()

    def run_ahead(
        self, last: list[list[int]], steps: int, tail: TailName, inputs: Arrays
    ) -> list[tuple[list[int], list[float]]]:
        """Has the device make `steps` tokens for each of the first rows, after its `last` one.

        Gives each row's tokens and their log-probabilities, up to any that the device could not
        choose. The row then holds all that those were made from.
        """
        histories = self.histories[: len(last)]
        arrays = self._runner.run_ahead(histories, last, steps, tail, inputs)
        chosen, logprobs = (arrays[NEXT + name][:, -steps:] for name in (CHOSEN, LOGPROBS))
        counts = np.logical_and.accumulate(np.isfinite(logprobs), 1).sum(1).tolist()
        made = []
        for history, own, tokens, scores, count in zip(
            histories, last, chosen.tolist(), logprobs.tolist(), counts, strict=True
        ):
            history += (own + tokens)[:count]
            made.append((tokens[:count], scores[:count]))
        return made

    def rewind(self, row: int, length: int) -> None:
        del self.histories[row][length:]

    def hash_rows(self, step: StepOutput) -> np.ndarray:
        """`[rows, positions, all heads]`, of the latest step."""
        return self._runner.hash_rows(step.call)

    def copy_row(self, row: int, source: Self, source_row: int, length: int) -> None:
        self.histories[row] = []  # in case the copy fails half way
        self._state.copy_row(row, source._state, source_row, length)
        self.histories[row] = source.histories[source_row][:length]

    def close(self) -> None:
        self._runner.close()
        self._state.close()

    def _one_token_each(self, tokens: list[list[int]]) -> bool:
        return len(tokens) <= self._limits.step_tokens and set(map(len, tokens)) == {1}

    def _step(
        self, rows: range, chunks: list[list[int]], output: str, every_position: bool
    ) -> tuple[StepOutput, list[int]]:
        """Also returns the rows whose outputs are not finite. Those do not take their tokens."""
        histories = self.histories[rows.start : rows.stop]
        call, values = self._runner.run(rows, histories, chunks, output, every_position)
        checked, counts = call.arrays[TOP_SUMS] if output == TOP_LOGITS else values, []
        sound, spoilt = _finite(checked), []
        for index, chunk in enumerate(chunks):
            if sound or not chunk or _finite(checked[index, : len(chunk)]):
                histories[index] += chunk
                counts.append(len(chunk))
            else:
                spoilt.append(rows[index])
                counts.append(0)
        return StepOutput(rows, counts, values, call), spoilt


def _finite(values: np.ndarray) -> bool:
    return math.isfinite(np.maximum.reduce(values, axis=None))  # the maximum keeps a NaN
