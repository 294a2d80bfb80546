"""From rows to their results: plan the batches, queue their steps, and collect what comes back."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.host_tables import HostTables
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.bundle.tails import MAX_LISTED, RESULT, VALUES
from engram_deploy.runtimes.backends.base import Backend
from engram_deploy.runtimes.batching.planning import NEARBY, Planner, Rectangle
from engram_deploy.runtimes.batching.results import Output, Row, Share
from engram_deploy.runtimes.batching.runner import Layout, PassRunner, Started
from engram_deploy.runtimes.batching.steps import Step, decoder_step, encoder_step
from engram_deploy.runtimes.decoding.cache import overflow_error

_BYTES_AHEAD = 64 << 20  # of host memory, for the steps that are under way
_STATE_BYTES = 1 << 30  # of a batch that takes several steps; a single row may need more
_NARROWEST = 16  # a batch has no more rows than one of this width would

Results = list[tuple[int, np.ndarray]]  # each with its row's index


class _Queued(NamedTuple):
    started: Started
    indices: list[int]
    shares: list[Share]
    has_tail: bool


class Pipeline:
    """Any thread may use it."""

    def __init__(self, bundle: Bundle, backend: Backend, tables: HostTables | None) -> None:
        self._model, self._backend, self._tables = bundle.manifest.model, backend, tables
        self._max_length, self._limits = bundle.manifest.options.max_length, backend.limits
        self._idle: list[PassRunner] = []
        model, limits = self._model, self._limits
        if model.decodes:  # no token sees the padding after it
            padded = self._max_length
        else:  # on a CPU, padding would only add work
            padded = model.padded_length if model.kind == "encoder" and limits.queues else 0
            padded = min(padded, limits.max_step or padded)
        padding = limits.pass_tokens // 8 if limits.queues else limits.step_cost
        self._planner = Planner(padded, padding, limits.queues)

    def run(self, rows: Sequence[Row], result: Output) -> Iterator[Results]:
        """The results, a batch at a time. A GPU starts on them now, and a CPU as they are read."""
        if not self._model.decodes and rows:
            self._limits.check(1, max(len(row.ids) for row in rows))
        batches = self._planner.plan(rows, partial(self._most_rows, result))
        queue: deque[tuple[Rectangle, list[_Queued]]] = deque()

        def start_one() -> bool:
            if batch := next(batches, None):
                with self.runner() as runner:
                    queue.append((batch, self._start(runner, self._planner, batch, rows, result)))
            return batch is not None

        def start_ahead() -> None:
            def held() -> int:
                return sum(step.started.host_bytes for _, steps in queue for step in steps)

            while self._limits.queues and held() < _BYTES_AHEAD and start_one():
                pass

        def results() -> Iterator[Results]:
            while queue or start_one():
                batch, steps = queue.popleft()
                found = self._collect(steps, result) or self._alone(batch, rows, result)
                start_ahead()
                yield found

        start_ahead()
        return results()

    @contextmanager
    def runner(self, keep: bool = True) -> Iterator[PassRunner]:
        """One that no other thread has. Unless `keep`, it is new, and its memory is freed after."""
        try:
            runner = (self._idle if keep else []).pop()
        except IndexError:
            runner = PassRunner(self._backend, self._model, self._tables)
        try:
            yield runner
        finally:
            if keep:
                self._idle.append(runner)

    def clear(self) -> None:
        """Frees the memory that is kept for later passes."""
        self._idle.clear()

    def _most_rows(self, result: Output, width: int, wanted: int) -> int:
        model, limits = self._model, self._limits
        chunk = min(width, limits.pass_chunk) if model.decodes else width
        bounds = [limits.pass_tokens // max(chunk, _NARROWEST)]
        bounds.append(limits.max_rows or bounds[0] if limits.queues else limits.rows_at_once)
        if model.kind == "decoder" or (result.name == LOGITS and not model.head.labels):
            bounds.append(limits.pass_logits // (min(wanted, chunk) * model.vocab_size))
        if model.states:
            row_bytes = sum(state.nbytes(1, model.capacity or width) for state in model.states)
            bounds.append(_STATE_BYTES // row_bytes)
        return max(1, min(bounds))

    def _start(
        self,
        runner: PassRunner,
        planner: Planner,
        batch: Rectangle,
        rows: Sequence[Row],
        result: Output,
    ) -> list[_Queued]:
        model, limits, width, queued = self._model, self._limits, batch.width, []
        capacity, chunk = model.capacity or width, width
        if model.decodes:
            tokens = min(limits.pass_tokens, limits.pass_logits // model.vocab_size) // batch.rows
            chunk = max(1, min(tokens, limits.max_step or tokens))
        turns = len(batch.families[0])
        runner.begin(Layout(batch.rows, capacity, turns == 1 and width <= chunk))
        for turn in range(turns):
            indices = [family[turn] for family in batch.families]
            own = [rows[index] for index in indices]
            ids, lengths = np.zeros((batch.rows, width), np.int64), np.full(batch.rows, width)
            for slot, row in zip(ids, own, strict=False):
                slot[: len(row.ids)] = row.ids
            lengths[: len(own)] = [len(row.ids) for row in own]
            start = min(row.positions.start for row in own)
            stop = max(row.positions.stop for row in own)
            # A fork runs on from what it shares with the row that had its slot before.
            first = width - planner.width_for(width - start, width) if turn else 0
            for fed in (range(at, min(at + chunk, width)) for at in range(first, width, chunk)):
                asked = _asked(planner, fed, start, stop)
                if model.kind == "decoder":
                    step = decoder_step(model.engram, ids, fed, asked or fed[-1:], capacity)
                else:
                    padded = lengths if width <= planner.padded_length else None
                    step = encoder_step(model, ids, padded, {}, [result.name], asked)
                recurs = planner.buckets and width <= planner.padded_length
                if asked:
                    queued.append(self._start_step(runner, step, recurs, indices, own, result))
                else:  # only context
                    queued.append(_Queued(runner.start(step, (), recurs), [], [], False))
        return queued

    def _start_step(
        self,
        runner: PassRunner,
        step: Step,
        recurs: bool,
        indices: list[int],
        rows: list[Row],
        result: Output,
    ) -> _Queued:
        shares, tail = [_share(row, step.given) for row in rows], None
        if result.tail and (ports := self._backend.tails.get(result.tail)):
            values = next(port for port in ports.inputs if port.name == VALUES)
            inputs = result.tail_inputs(shares, *values.sized(**step.sizes))
            if all(x.shape[-1] <= max(len(step.given), MAX_LISTED) for x in inputs.values()):
                tail = result.tail, inputs
        return _Queued(runner.start(step, [result.name], recurs, tail), indices, shares, bool(tail))

    def _collect(self, steps: list[_Queued], result: Output) -> Results | None:
        """None if a result is NaN or infinite."""
        parts: dict[int, list[np.ndarray]] = {}
        port = self._model.output(result.name) if self._model.kind == "encoder" else None
        by_token = port is None or port.shape[1:2] == ("length",)
        for started, indices, shares, has_tail in steps:
            outputs = started.finish()
            if not indices:
                continue
            values, found = outputs[RESULT if has_tail else result.name], []
            for index, share, own in zip(indices, shares, values, strict=False):
                if share.in_row.start == share.in_row.stop:
                    continue
                if has_tail:
                    own = result.from_tail(own, share)
                elif by_token:
                    own = result.on_host(own[share.in_step], share)
                found.append(own)
                parts.setdefault(index, []).append(own)
            checked = [values[: len(indices)]] if has_tail else found
            if not all(own.max() < np.inf for own in checked):  # the maximum keeps a NaN
                return None
        return [(i, own[0] if len(own) == 1 else result.joined(own)) for i, own in parts.items()]

    def _alone(self, batch: Rectangle, rows: Sequence[Row], result: Output) -> Results:
        """Padding may have overflowed, or an earlier batch may have left a NaN in the state."""
        self.clear()
        planner, found = replace(self._planner, padded_length=0, buckets=False), []
        for index in (index for family in batch.families for index in family):
            lone = Rectangle([range(index, index + 1)], 1, len(rows[index].ids))
            with self.runner(keep=False) as runner:
                own = self._collect(self._start(runner, planner, lone, rows, result), result)
            if own is None:
                raise overflow_error()
            found += own
        return found


def _asked(planner: Planner, fed: range, start: int, stop: int) -> range:
    """The positions to compute among those that are fed: all from `start` to `stop`, if any."""
    start, stop = max(start, fed.start), min(stop, fed.stop)
    if start >= stop or not planner.buckets:
        return range(start, stop)
    count = stop - start
    count = planner.width_for(count, len(fed)) if count > 2 else min(2, len(fed))
    count = len(fed) if len(fed) - count < NEARBY and count > NEARBY else count
    start = min(start, fed.stop - count)
    return range(start, start + count)


def _share(row: Row, given: range) -> Share:
    own = row.positions
    start = max(own.start, given.start)
    stop = max(start, min(own.stop, given.stop))
    in_step = slice(start - given.start, stop - given.start)
    return Share(row, in_step, slice(start - own.start, stop - own.start))
