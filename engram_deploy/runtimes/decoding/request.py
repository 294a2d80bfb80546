"""A request: what its caller sees of it, and what the scheduler keeps for it."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from engram_deploy.errors import InputError
from engram_deploy.runtimes.decoding.drafting import Drafter
from engram_deploy.runtimes.decoding.logprobs import PromptScores, TokenScore
from engram_deploy.runtimes.decoding.sampling import Sampler
from engram_deploy.runtimes.decoding.settings import Settings
from engram_deploy.runtimes.text.streaming import TextStream

if TYPE_CHECKING:
    from engram_deploy.runtimes.decoding.scheduler import Scheduler

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Piece:
    id: int
    text: str | None  # empty while a character or a stop string is unfinished; None with no codec
    logprob: float | None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # the likeliest ids here, in order


@dataclass(frozen=True)
class Result:
    ids: list[int]
    text: str | None  # without the stop string
    finish_reason: FinishReason
    logprobs: list[float] | None
    cached_tokens: int  # of the prompt, which were not computed again


class Sequence:
    """The ids of one request so far. Only the scheduler's thread changes a running one."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        seed: tuple[int, ...],
        max_length: int,
        text: TextStream | None,
    ) -> None:
        self.ids, self.prompt_length, self.settings = prompt, len(prompt), settings
        self.left = settings.new_tokens_after(len(prompt), max_length)
        self.sampler = Sampler(settings, self.ids, seed)
        self.start = 0  # of the ids that the model sees, once they have outgrown the context
        self.cached_tokens: int | None = None
        self.scores = (
            PromptScores(prompt, settings.top_logprobs) if settings.prompt_logprobs else None
        )
        self.finished: FinishReason | BaseException | None = (
            None if self.left or self.unscored else "length"
        )
        self.cancelled = False
        self.speculates = settings.speculate
        # Shared by the sequences of one `generate`, which nobody reads until all are done.
        self.group: object | None = None
        self.on_piece: Callable[[Piece], None] | None = None
        self.on_finish: Callable[[], None] = lambda: None
        self._max_length, self._text = max_length, text
        self._drafter: Drafter | None = None
        self._slide()

    @property
    def context(self) -> list[int]:
        return self.ids[self.start :]

    @property
    def new_ids(self) -> list[int]:
        return self.ids[self.prompt_length :]

    @property
    def begun(self) -> bool:
        return len(self.ids) > self.prompt_length

    @property
    def unscored(self) -> int:
        """How many of the prompt's tokens still wait for the score that was asked for."""
        return self.scores.missing if self.scores else 0

    def append(self, token: int, score: TokenScore | None) -> None:
        settings = self.settings
        self.ids.append(token)
        self.left -= 1
        stopped, text = token in settings.stop_ids, None
        if self._text:
            may_stop = len(self.ids) - self.prompt_length > settings.min_new_tokens
            text = self._text.push(token, last=stopped or not self.left, may_stop=may_stop)
            stopped = stopped or self._text.stopped
        if self.on_piece:
            self.on_piece(Piece(token, text, *(score or (None,))))
        if stopped or not self.left:
            self.finish("stop" if stopped else "length")
        elif settings.keep_last:
            self._slide()

    def finish(self, reason: FinishReason | BaseException) -> None:
        if self.finished is None:
            self.finished, self._drafter, self._text = reason, None, None
            self.on_finish()
            # They point back at the request, which could then be freed only by the collector.
            self.on_piece, self.on_finish = None, lambda: None

    def finish_if_only_scoring(self) -> None:
        if not (self.left or self.unscored):
            self.finish("length")

    def draft(self, cost: float, most: int) -> list[int]:
        """Guesses at the next tokens, each of which is likely to save more than `cost` steps."""
        if self._drafter is None:
            self._drafter = Drafter(self.ids[: self.prompt_length])
        for token in self.ids[len(self._drafter) :]:
            self._drafter.append(token)
        room = self._max_length - (len(self.ids) - self.start)
        return self._drafter.propose(cost, min(self.left - 1, room, most))

    def _slide(self) -> None:
        if self.settings.keep_last and len(self.ids) - self.start > self._max_length:
            self.start = len(self.ids) - self.settings.keep_last


class Request:
    """A generation in progress. Make one with `Model.submit`. Any thread may use it."""

    def __init__(self, sequence: Sequence, scheduler: "Scheduler", has_text: bool) -> None:
        self._sequence, self._scheduler, self._has_text = sequence, scheduler, has_text
        self._pieces: list[Piece] = []
        self._watcher: Callable[[], None] = lambda: None
        # Two conditions, so that a thread that waits for the end is not woken by every token.
        self._changed = threading.Condition(lock := threading.Lock())
        self._ended = threading.Condition(lock)
        sequence.on_piece, sequence.on_finish = self._add, self._end

    @property
    def done(self) -> bool:
        return self._sequence.finished is not None

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were not computed again. It is 0 until its turn comes."""
        return self._sequence.cached_tokens or 0

    def pieces(self, start: int = 0) -> list[Piece]:
        """Those made so far, from `start` on. It does not wait."""
        return self._pieces[start:]

    def prompt_pieces(self) -> list[Piece]:
        """With `prompt_logprobs`, the prompt's tokens from the second on, without their text.

        They are all there once the first new token is, or once the request has ended by itself.
        """
        sequence = self._sequence
        if sequence.scores is None:
            raise InputError("Submit the request with prompt_logprobs=True to score its prompt.")
        scored = zip(sequence.ids[1:], sequence.scores.entries, strict=False)
        return [Piece(token, None, *score) for token, score in scored]

    def watch(self, watcher: Callable[[], None]) -> None:
        """Calls `watcher` now, after each new piece and at the end, in place of any earlier one.

        It runs on the scheduler's thread, so it should only wake whoever reads the request.
        """
        self._watcher = watcher
        watcher()

    def __iter__(self) -> Iterator[Piece]:
        """Yields each piece from the first on, as it is made. Raises what `result` would."""
        count = 0
        while True:
            self._wait(self._changed, lambda: len(self._pieces) > count or self.done)  # noqa: B023
            if count == len(self._pieces):
                self.result()
                return
            yield self._pieces[count]
            count += 1

    def cancel(self) -> None:
        """Stops after the step that is running. The result holds what was made until then."""
        self._scheduler.cancel(self._sequence)

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the end. Raises its error, or TimeoutError after `timeout` seconds."""
        self._wait(self._ended, lambda: self.done, timeout)
        sequence, pieces = self._sequence, self._pieces
        if isinstance(sequence.finished, BaseException):
            raise sequence.finished
        assert sequence.finished is not None
        logprobs = [piece.logprob for piece in pieces if piece.logprob is not None]
        return Result(
            ids=[piece.id for piece in pieces],
            text="".join(piece.text or "" for piece in pieces) if self._has_text else None,
            finish_reason=sequence.finished,
            logprobs=logprobs if sequence.settings.logprobs else None,
            cached_tokens=self.cached_tokens,
        )

    def _add(self, piece: Piece) -> None:
        with self._changed:
            self._pieces.append(piece)
            self._changed.notify_all()
        self._watcher()

    def _end(self) -> None:
        with self._changed:
            self._changed.notify_all()
            self._ended.notify_all()
        self._watcher()

    def _wait(
        self, event: threading.Condition, ready: Callable[[], bool], timeout: float | None = None
    ) -> None:
        with event:
            if not ready():
                self._scheduler.check_caller()
                if not event.wait_for(ready, timeout):
                    raise TimeoutError(f"The request is still running after {timeout} s.")
