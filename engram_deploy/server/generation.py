"""One HTTP request's choices on the scheduler, read from the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from engram_deploy.runtimes import Model, Piece, Request
from engram_deploy.server.failures import ApiError
from engram_deploy.server.metrics import Metrics
from engram_deploy.server.prompts import Prompt, too_long
from engram_deploy.server.schemas import GenerationBody
from engram_deploy.server.settings import MAX_VALUES

# An exact count would let a client work out another's prompt, by guessing one token at a time.
_CACHED_MULTIPLE = 16
# Each chunk takes time from the model, so a stream's tokens are gathered between its writes: for
# this long for each running row, within these bounds.
_PAUSE_A_ROW, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.008, 0.02, 0.125


@dataclass
class Choice:
    index: int
    prompt: Prompt
    request: Request
    read: int = 0  # of its pieces
    begun_at: float | None = None
    finish_reason: str | None = None

    @property
    def cached_tokens(self) -> int:
        return self.request.cached_tokens // _CACHED_MULTIPLE * _CACHED_MULTIPLE


Update = tuple[Choice, list[Piece]]


def submit(model: Model, body: GenerationBody, prompts: list[Prompt], param: str) -> list[Choice]:
    """`n` choices for each prompt, with the samples that `generate` gives those copies."""
    longest = max(len(prompt.ids) for prompt in prompts)
    count, options = body.new_tokens(model.max_length - longest), body.options(model.stop_ids)
    if longest + count > model.max_length:
        raise too_long(
            f"The context holds {model.max_length:,} tokens, and a prompt of {longest:,} leaves "
            f"room for {model.max_length - longest:,} new ones, not {count:,}. Lower max_tokens, "
            "or shorten the prompt.",
            param,
        )
    copies = [prompt for prompt in prompts for _ in range(body.n)]
    if body.top_count is not None:
        scored = sum(count + len(p.ids) * options.get("prompt_logprobs", False) for p in copies)
        if (values := scored * (1 + body.top_count)) > MAX_VALUES:
            raise ApiError(
                400,
                f"The response could hold {values:,} log-probabilities, and the limit is "
                f"{MAX_VALUES:,}. Lower max_tokens, or send fewer prompts at once.",
                "logprobs",
            )
    requests = model.submit_all([prompt.ids for prompt in copies], count, **options)
    return [Choice(i, *pair) for i, pair in enumerate(zip(copies, requests, strict=True))]


class Generation:
    """The scheduler never waits for a reader: a slow one gets several tokens at a time."""

    def __init__(
        self,
        model: Model,
        choices: list[Choice],
        body: GenerationBody,
        metrics: Metrics,
        arrival: float,
    ) -> None:
        self.choices, self._metrics, self._arrival = choices, metrics, arrival
        self._model, self._n = model, body.n
        self._paused = not body.stream  # only a choice's first token and its end wake the loop
        self._loop, self._woken, self._rung = asyncio.get_running_loop(), asyncio.Event(), False
        for choice in choices:
            choice.request.watch(partial(self._ring, choice))

    async def updates(self) -> AsyncIterator[list[Update]]:
        """What each choice has gained, until all have ended. Raises the first one's error."""
        while unfinished := [choice for choice in self.choices if not choice.finish_reason]:
            await self._woken.wait()
            self._woken.clear()
            self._rung = False
            taken = [(choice, self._take(choice)) for choice in unfinished]
            if updates := [(c, pieces) for c, pieces in taken if pieces or c.finish_reason]:
                if not self._paused:
                    self._pause()
                yield updates

    def usage(self) -> dict[str, Any]:
        firsts = self.choices[:: self._n]  # a prompt counts once, however many choices it has
        prompt, new = sum(len(c.prompt.ids) for c in firsts), sum(c.read for c in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }

    def close(self) -> None:
        """Frees the rows of whatever is still running."""
        for choice in self.choices:
            choice.request.watch(lambda: None)
            choice.request.cancel()
            self._metrics.generated_tokens.inc(len(choice.request.pieces(choice.read)))

    def _pause(self) -> None:
        def resume() -> None:
            self._paused = False
            self._woken.set()

        seconds, self._paused = _PAUSE_A_ROW * self._model.occupancy()[0], True
        self._loop.call_later(min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE), resume)

    def _ring(self, choice: Choice) -> None:
        """On the scheduler's thread. Waking the loop takes time from the model, so it is rare."""
        is_urgent = choice.begun_at is None or choice.request.done
        if not self._rung and (is_urgent or not self._paused):
            self._rung = True
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._woken.set)

    def _take(self, choice: Choice) -> list[Piece]:
        done = choice.request.done  # asked first, so that no last piece is missed
        pieces, metrics, now = choice.request.pieces(choice.read), self._metrics, time.monotonic()
        if done:
            choice.finish_reason = choice.request.result().finish_reason
        choice.read += len(pieces)
        metrics.generated_tokens.inc(len(pieces))
        if choice.begun_at is None and (pieces or done):
            choice.begun_at = now
            metrics.first_token.observe(now - self._arrival)
            metrics.prompt_tokens.inc(len(choice.prompt.ids))
            metrics.cached_tokens.inc(choice.cached_tokens)
        elif done and choice.begun_at is not None and now > choice.begun_at:
            metrics.rate.observe((choice.read - 1) / (now - choice.begun_at))
        return pieces
