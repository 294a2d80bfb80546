"""The endpoints, over one loaded model."""

import asyncio
import time
from collections.abc import Callable

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from engram_deploy.errors import BundleError
from engram_deploy.runtimes import Model
from engram_deploy.server.batcher import Batcher
from engram_deploy.server.choices import (
    ChatWriter,
    ChoiceWriter,
    CompletionWriter,
    Json,
    TokenTexts,
)
from engram_deploy.server.encoding import Work, embedding_work, prediction_work
from engram_deploy.server.failures import FILES_CHANGED, ApiError, as_api_error, busy
from engram_deploy.server.generation import Generation, submit
from engram_deploy.server.metrics import Metrics
from engram_deploy.server.prompts import Prompt, read_chat, read_prompts
from engram_deploy.server.responses import Reply, json_response
from engram_deploy.server.schemas import (
    Body,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    GenerationBody,
    PredictionBody,
)
from engram_deploy.server.settings import MAX_CHOICES, ServerSettings

_SMALL_BODY = 2048  # bytes, which are read sooner than a thread could be woken for them


class Service:
    def __init__(self, model: Model, settings: ServerSettings) -> None:
        self._model, self._settings, self._texts = model, settings, TokenTexts(model)
        self._capacity = model.rows_at_once + settings.max_queue
        self._created, self._broken = int(time.time()), False
        self.metrics = Metrics(settings.replica)
        self.metrics.watch_queue(self._occupancy)
        self._batcher = Batcher(model, self.metrics)

    async def completions(self, request: Request) -> Response:
        def read(model: Model, body: CompletionBody) -> list[Prompt]:
            return read_prompts(model, body.prompt, "prompt", MAX_CHOICES // body.n)

        return await self._generate(request, CompletionBody, read, CompletionWriter, "prompt")

    async def chat(self, request: Request) -> Response:
        def read(model: Model, body: ChatBody) -> list[Prompt]:
            return [read_chat(model, body)]

        return await self._generate(request, ChatBody, read, ChatWriter, "messages")

    async def embeddings(self, request: Request) -> Response:
        _, work = await self._read(request, EmbeddingBody, embedding_work)
        return await self._encode(work)

    async def predictions(self, request: Request) -> Response:
        _, work = await self._read(request, PredictionBody, prediction_work)
        return await self._encode(work)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return json_response(self._card())

    async def health(self) -> Response:
        if self._broken:
            raise ApiError(503, FILES_CHANGED)
        return json_response({"status": "ok"})

    async def report(self) -> Response:
        return Response(generate_latest(self.metrics), media_type=CONTENT_TYPE_LATEST)

    def failed(self, error: Exception) -> ApiError:
        self._broken |= isinstance(error, BundleError)
        return as_api_error(error)

    async def _generate[AnyGeneration: GenerationBody](
        self,
        request: Request,
        kind: type[AnyGeneration],
        read: Callable[[Model, AnyGeneration], list[Prompt]],
        writer: type[ChoiceWriter],
        param: str,
    ) -> Response:
        arrival = time.monotonic()
        if not self._model.bundle.manifest.model.decodes:
            message = "This model cannot generate. Use /v1/embeddings or /v1/predictions."
            raise ApiError(400, message, "model")
        body, prompts = await self._read(request, kind, read)
        self._check_room(len(prompts) * body.n)
        choices = submit(self._model, body, prompts, param)
        generation = Generation(self._model, choices, body, self.metrics, arrival)
        request.state.cleanup.callback(generation.close)
        writers = [writer(choice, body, self._texts) for choice in choices]
        reply = Reply(generation, writers, body, self._settings.name)
        return await (reply.streamed(self.failed) if body.stream else reply.whole())

    async def _encode(self, work: Work) -> Response:
        self._check_room(1)
        results = await self._batcher.run(work.rows, work.output)
        self.metrics.prompt_tokens.inc(tokens := sum(len(row.ids) for row in work.rows))

        def write() -> Response:
            data = [work.entry(index, values) for index, values in enumerate(results)]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            name = self._settings.name
            return json_response({"object": "list", "data": data, "model": name, "usage": usage})

        return write() if len(results) == 1 else await asyncio.to_thread(write)

    async def _read[AnyBody: Body, Result](
        self, request: Request, kind: type[AnyBody], read: Callable[[Model, AnyBody], Result]
    ) -> tuple[AnyBody, Result]:
        """Parses and tokenises, which for a large body would hold up every stream."""
        self._check_room(1)

        def parse() -> tuple[AnyBody, Result]:
            body = kind.parse(request.state.body)
            self._check_name(body.model)
            return body, read(self._model, body)

        return parse() if len(request.state.body) <= _SMALL_BODY else await asyncio.to_thread(parse)

    def _check_name(self, name: str | None) -> None:
        if name not in (None, own := self._settings.name, self._settings.bundle):
            message = f"This server has the model {own!r}, and not {name!r:.80}."
            raise ApiError(404, message, "model", "model_not_found")

    def _check_room(self, rows: int) -> None:
        if rows > self._capacity:
            message = f"This server holds up to {self._capacity:,} choices at once, not {rows:,}."
            raise ApiError(400, message, "n")
        if sum(self._occupancy()) + rows > self._capacity:
            raise busy()

    def _occupancy(self) -> tuple[int, int]:
        running, waiting = self._batcher.occupancy()
        rows = self._model.occupancy() if self._model.bundle.manifest.model.decodes else (0, 0)
        return running + rows[0], waiting + rows[1]

    def _card(self) -> Json:
        return {
            "id": self._settings.name,
            "object": "model",
            "created": self._created,
            "owned_by": "engram-deploy",
            "max_model_len": self._model.max_length,
        }
