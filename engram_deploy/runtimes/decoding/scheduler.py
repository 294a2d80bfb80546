"""Continuous batching: requests join the running batch between steps, and leave it when done."""

import atexit
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import perf_counter

from engram_deploy.bundle.ports import LOGITS, TOP_LOGITS
from engram_deploy.errors import BackendError, InputError, OutOfMemoryError
from engram_deploy.runtimes.backends.base import Backend
from engram_deploy.runtimes.decoding.cache import StepOutput, overflow_error
from engram_deploy.runtimes.decoding.logits import StepLogits
from engram_deploy.runtimes.decoding.pool import RowPool
from engram_deploy.runtimes.decoding.runs import Runs
from engram_deploy.runtimes.decoding.sampling import next_tokens
from engram_deploy.runtimes.decoding.sequence import Sequence
from engram_deploy.runtimes.decoding.speculation import Speculator

_RESERVED_AHEAD = 1024  # tokens; a request that makes more has the cache grow as it goes
_EVICTED = -1  # in place of a row's start: its request must queue again
_OPEN: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


class Scheduler:
    """Any thread may call all but `step`. Steps run on one thread, while there is work."""

    def __init__(self, pool: RowPool, backend: Backend, max_length: int) -> None:
        limits, ports = backend.limits, backend.ports
        self._pool, self._limits, self._max_length = pool, limits, max_length
        self._output = TOP_LOGITS if ports.has(TOP_LOGITS) else LOGITS
        self._speculator = Speculator([w for w in limits.draft_widths if w <= limits.max_chunk])
        self._runs = Runs() if "draw" in backend.tails else None
        self._running: list[Sequence] = []  # by row
        self._starts: list[int] = []  # each row's `Sequence.start` when it was admitted
        self._prefilling = False  # a row may still be taking in its prompt
        self._full = False  # there was no memory for another row, and none has left since
        self._lock = threading.Lock()  # guards what follows
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._arrivals: list[tuple[int, int]] = []
        self._thread: threading.Thread | None = None
        self._closed = self._clearing = False
        _OPEN.add(self)

    def add(self, sequences: list[Sequence]) -> None:
        if not (sequences := [sequence for sequence in sequences if not sequence.finished]):
            return
        with self._lock:
            if self._closed:
                raise InputError("This model is closed.")
            self._waiting.update(dict.fromkeys(sequences))
            rows = self._unfinished() + len(self._waiting)
            self._arrivals.append((rows, max(map(self._reserved, sequences))))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="engram", daemon=True)
                self._thread.start()

    def occupancy(self) -> tuple[int, int]:
        """How many requests are running, and how many are waiting for a row."""
        with self._lock:
            return self._unfinished(), len(self._waiting)

    def cancel(self, sequence: Sequence) -> None:
        with self._lock:
            sequence.cancelled = True
            if sequence in self._waiting:
                del self._waiting[sequence]
                sequence.finish("cancelled")

    def clear(self) -> None:
        """Frees the cache now or, if requests are running, as soon as none is."""
        with self._lock:
            self._clearing = True
            if self._thread is None:
                self._clear_if_asked()

    def close(self) -> None:
        """Waits for the running step, and fails every unfinished request."""
        self.check_caller()
        with self._lock:
            self._closed, thread = True, self._thread
        if thread:
            thread.join()
        self._pool.clear()

    def check_caller(self) -> None:
        if threading.current_thread() is self._thread:
            raise InputError(
                "A logits_processor cannot wait for its own model, whose steps wait for it. "
                "Use a batch there, or a second model."
            )

    def step(self) -> None:
        """Takes in a chunk of prompts, and then makes tokens for each row that is ready."""
        if self._prefilling or self._waiting:
            self._prefilling = self._prefill()
        # Nobody reads a `generate` before it ends, and its rows are faster in step.
        if self._running and not (self._prefilling and self._one_group()):
            self._decode()
        self._release()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if self._closed:
                    self._fail_all(InputError("The model was closed before this request finished."))
                self._clear_if_asked()
                if not (self._running or self._waiting):
                    self._thread = None
                    return
                arrivals, self._arrivals = self._arrivals, []
            try:
                for rows, length in arrivals:
                    self._pool.expect(rows, length)
                self.step()
            except BaseException as error:
                # It belongs to no row, and no caller may be left waiting.
                with self._lock:
                    self._fail_all(error)

    def _unfinished(self) -> int:
        # A caller can be back before its finished rows are freed. A row that moves meanwhile is
        # listed twice, hence the set.
        return len({sequence for sequence in self._running if not sequence.finished})

    def _clear_if_asked(self) -> None:
        if self._clearing and not self._running:
            self._pool.clear()
            self._clearing = False

    def _fail_all(self, error: BaseException) -> None:
        for sequence in (*self._running, *self._waiting):
            sequence.finish(error)
        self._running, self._starts, self._full = [], [], False
        self._waiting.clear()
        self._pool.clear()

    def _prefill(self) -> bool:
        """Returns whether there was anything to take in. A single token is left to `_decode`."""
        chunk = self._limits.max_chunk
        tokens: list[list[int]] = []
        streaming = any(s.begun and not s.group for s in self._running)
        budget = chunk if streaming else self._limits.step_tokens
        before = self._pool.cache if streaming else None
        while budget > 0 and (len(tokens) < len(self._running) or self._admit()):
            pending = self._pending(len(tokens), 2 * chunk)
            taken = pending[:chunk] if len(pending) > 1 else []
            if unscored := self._running[len(tokens)].unscored:
                taken = taken[:unscored]  # its last token scores none, and is left to `_decode`
            if len(taken) > budget and any(tokens):
                break
            if len(pending) > len(taken) > 0:
                self._pool.cache.expect(pending, len(taken))
            tokens.append(taken)
            budget -= len(taken)
        if streaming and self._pool.cache is not before:
            return True  # moving to a larger cache has held up the streams enough for one step
        # Only the rows that score their prompts pay for the logits at every position.
        scored = [ids if s.unscored else [] for ids, s in zip(tokens, self._running, strict=False)]
        plain = [[] if other else ids for ids, other in zip(tokens, scored, strict=True)]
        if any(plain):
            self._feed(plain, self._output, False, partial(self._take, [[]] * len(plain)))
        if any(scored):
            self._feed(scored, LOGITS, True, self._score)
        return any(tokens)

    def _decode(self) -> None:
        running = self._running
        if self._prefilling:
            tokens = [self._pending(row, 2) for row in range(len(running))]
            tokens = [pending if len(pending) == 1 else [] for pending in tokens]
        else:
            tokens = [[] if sequence.finished else sequence.ids[-1:] for sequence in running]
        drafts = self._speculator.drafts(running, tokens)
        if guessing := any(drafts):
            tokens = list(map(operator.add, tokens, drafts))
        self._grow(tokens)
        admitting = self._prefilling and self._waiting
        runs = self._runs if all(tokens) and not (guessing or admitting) else None
        if runs and runs.suit(running):
            self._speculator.took(runs.make(self._pool.cache, running, tokens))
        elif any(tokens):
            self._speculator.took(
                self._feed(tokens, self._output, guessing, partial(self._take, drafts))
            )

    def _pending(self, row: int, most: int) -> list[int]:
        """The first of the row's ids that its cache does not hold yet."""
        sequence = self._running[row]
        if sequence.finished or sequence.start != self._starts[row]:
            return []
        held = sequence.start + len(self._pool.cache.histories[row])
        return sequence.ids[held : held + most]

    def _admit(self) -> bool:
        if self._full or len(self._running) == self._limits.rows_at_once or not self._waiting:
            return False
        with self._lock:
            if (sequence := next(iter(self._waiting), None)) is None:
                return False
            if any(
                len(self._pending(row, 2)) > 1
                and self._pool.will_hold(row, other.context, sequence)
                for row, other in enumerate(self._running)
            ):
                return False
            del self._waiting[sequence]
            self._running.append(sequence)
        try:
            cached = self._pool.acquire(sequence, self._reserved(sequence))
        except OutOfMemoryError as error:
            self._running.pop()
            self._full = bool(self._running)
            if self._full:
                self._requeue(sequence)
            else:
                sequence.finish(error)
            return False
        self._starts.append(sequence.start)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        sequence.finish_if_only_scoring()  # all of its scores may have been there
        return True

    def _reserved(self, sequence: Sequence) -> int:
        length = len(sequence.ids) - sequence.start + min(sequence.left, _RESERVED_AHEAD)
        return min(length, self._max_length)

    def _grow(self, tokens: list[list[int]]) -> None:
        """A row for whose `tokens` there is no memory takes none, and waits for its turn again."""
        cache = self._pool.cache
        ends = list(map(operator.add, map(len, tokens), map(len, cache.histories)))
        if max(ends) > cache.max_length:
            self._pool.expect(len(tokens), max(ends))
            try:
                self._pool.make_room(len(tokens), max(ends))
            except OutOfMemoryError:
                for row in (row for row, end in enumerate(ends) if end > cache.max_length):
                    tokens[row], self._starts[row] = [], _EVICTED

    def _feed(
        self,
        tokens: list[list[int]],
        name: str,
        every_position: bool,
        take: Callable[[StepOutput], None],
    ) -> float:
        """Returns the seconds that its steps took, without `take`."""
        fed, seconds = 0, 0.0  # the rows before `fed` have had their step
        try:
            start = perf_counter()
            for output in self._pool.cache.feed(tokens, name, every_position):
                seconds += perf_counter() - start
                take(output)
                fed, start = max(fed, output.rows.stop), perf_counter()
        except BackendError as error:
            unfed = [row for row in range(fed, len(tokens)) if tokens[row]]
            for row in unfed or range(len(tokens)):
                self._running[row].finish(error)
        return seconds

    def _score(self, output: StepOutput) -> None:
        for row, count, logits in zip(output.rows, output.counts, output.values, strict=True):
            sequence = self._running[row]
            if output.failed:
                sequence.finish(overflow_error())
            elif count and sequence.scores:
                sequence.scores.extend(logits[:count])
                sequence.finish_if_only_scoring()

    def _take(self, drafts: list[list[int]], output: StepOutput) -> None:
        """Draws each token from its own logits, with the random number that it would have had.

        A guess that equals the token only means that the next logits are there already, so
        speculation changes no distribution.
        """
        running, histories, first = self._running, self._pool.cache.histories, output.rows.start
        if output.failed:
            if drafts[first]:  # perhaps only a guess overflowed
                running[first].speculates = False
            else:
                running[first].finish(overflow_error())
            return
        logits = StepLogits(output.call, self._output == TOP_LOGITS)
        due = {  # by row: the position whose logits choose its next token
            row: 0
            for row, count in zip(output.rows, output.counts, strict=True)
            if count and running[row].start + len(histories[row]) >= len(running[row].ids)
        }
        while due:
            turns, rows, positions = [], [], []
            for row, position in due.items():
                sampler = running[row].sampler
                for ahead in range(len(drafts[row]) + 1 if sampler.looks_ahead else 1):
                    turns.append((sampler, ahead))
                    rows.append(row - first)
                    positions.append(position + ahead)
            choices = next_tokens(turns, logits, rows, positions)
            for index, position, choice in zip(rows, positions, choices, strict=True):
                if due.pop(row := index + first, None) is None:
                    continue  # an earlier guess of this row was wrong
                sequence, draft = running[row], drafts[row]
                try:
                    if isinstance(choice, Exception):
                        raise choice
                    sequence.append(*choice)
                except Exception as error:  # from its own processor or its own text
                    sequence.finish(error)
                if position < len(draft):
                    if not sequence.finished and sequence.ids[-1] == draft[position]:
                        due[row] = position + 1
                    else:
                        del histories[row][position - len(draft) :]

    def _release(self) -> None:
        """From the last row down, so that rows that finish together need no moving."""
        running, starts = self._running, self._starts
        for row in reversed(range(len(running))):
            sequence = running[row]
            if sequence.cancelled:
                sequence.finish("cancelled")
            if sequence.finished or sequence.start != starts[row]:
                self._pool.release(row)
                running[row], starts[row], self._full = running[-1], starts[-1], False
                del running[-1], starts[-1]
                if not sequence.finished:  # its context has slid, or there was no memory for it
                    self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        with self._lock:
            if sequence.cancelled:
                sequence.finish("cancelled")
            else:
                self._waiting[sequence] = None
                self._waiting.move_to_end(sequence, last=False)

    def _one_group(self) -> bool:
        group = self._running[0].group
        return group is not None and all(sequence.group is group for sequence in self._running)


@atexit.register
def _close_all() -> None:
    """A step that is still inside a library when Python shuts down would abort the process."""
    for scheduler in list(_OPEN):
        scheduler.close()
