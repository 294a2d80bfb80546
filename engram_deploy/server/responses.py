"""A generation as one JSON response, or as a stream of server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from engram_deploy.server.choices import ChoiceWriter, Json
from engram_deploy.server.failures import ApiError
from engram_deploy.server.generation import Generation, Update
from engram_deploy.server.schemas import GenerationBody

# The second keeps nginx from holding tokens back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_response(content: Json) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


class Reply:
    def __init__(
        self, generation: Generation, writers: list[ChoiceWriter], body: GenerationBody, name: str
    ) -> None:
        self._generation, self._writers, self._body = generation, writers, body
        self._head = {
            "id": f"{writers[0].id_prefix}-{uuid.uuid4().hex}",
            "object": writers[0].chunk_kind if body.stream else writers[0].whole_kind,
            "created": int(time.time()),
            "model": name,
        }

    async def whole(self) -> Response:
        async for _ in self._generation.updates():
            pass

        def write() -> Response:
            choices = [
                writer.write(choice.request.pieces())
                for writer, choice in zip(self._writers, self._generation.choices, strict=True)
            ]
            usage = self._generation.usage()
            return json_response(self._head | {"choices": choices, "usage": usage})

        return await self._written(write)

    async def streamed(self, failed: Callable[[Exception], ApiError]) -> Response:
        """The headers wait for the first token, so that an early failure has its own status."""
        updates = self._generation.updates()
        first = await self._written(partial(self._events, await anext(updates)))

        async def events() -> AsyncIterator[bytes]:
            try:
                openings = filter(None, (writer.opening() for writer in self._writers))
                yield b"".join(self._chunk([part], False) for part in openings) + first
                async for later in updates:
                    if written := self._events(later):
                        yield written
            except Exception as error:
                yield _event(failed(error).body())
                return
            last = self._chunk([], True) if self._body.stream_options.include_usage else b""
            yield last + _event(b"[DONE]")

        return StreamingResponse(events(), media_type="text/event-stream", headers=_STREAM_HEADERS)

    async def _written[Written](self, write: Callable[[], Written]) -> Written:
        """A prompt's log-probabilities can take long enough that other streams would stall."""
        return write() if self._body.top_count is None else await asyncio.to_thread(write)

    def _events(self, updates: list[Update]) -> bytes:
        options = self._body.stream_options
        with_usage = options.include_usage and options.continuous_usage_stats
        parts = (self._writers[choice.index].write(pieces) for choice, pieces in updates)
        return b"".join(self._chunk([part], with_usage) for part in parts if part)

    def _chunk(self, choices: list[Json], with_usage: bool) -> bytes:
        usage = self._generation.usage() if with_usage else None
        fields = self._head | {"choices": choices, "usage": usage}
        # Some clients end a line at characters such as U+2028, so those are escaped.
        return _event(to_json(fields, ensure_ascii=True, inf_nan_mode="null"))


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
