"""What every request passes through: who may call, how much they may send, and their leaving."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engram_deploy.server.failures import ApiError, busy
from engram_deploy.server.settings import (
    CLIENT_SECONDS,
    MAX_BODY_BYTES,
    MAX_HELD_BYTES,
    ServerSettings,
    is_loopback,
)

HEALTH_PATH = "/health"
CLIENT_LEFT = 499  # nginx's status for this, which is only counted and never sent


class Guard:
    """Gives a handler `request.state.body`, and `request.state.cleanup` for what it must undo.

    A handler is cancelled when its client leaves, or stops reading.
    """

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        count: Callable[[str, int], None],
        failed: Callable[[Exception], ApiError],
    ) -> None:
        """`count` is told each request's path and status. `failed` puts an error into words."""
        self._app, self._settings, self._count, self._failed = app, settings, count, failed
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, status, started = Request(scope, receive), CLIENT_LEFT, False

        async def send_in_time(message: Message) -> None:
            nonlocal status, started
            status, started = message.get("status", status), True
            try:
                async with asyncio.timeout(CLIENT_SECONDS):
                    await send(message)
            except (TimeoutError, OSError):
                raise ClientDisconnect from None

        try:
            with ExitStack() as cleanup:
                self._check_caller(request.headers, scope["path"])
                request.state.cleanup = cleanup
                request.state.body = await self._read(request, cleanup)
                await self._answer(scope, receive, send_in_time)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except asyncio.CancelledError:  # the server can wait no longer, and would log a traceback
            if not started:
                await ApiError(503, "The server is stopping.").response()(scope, receive, send)
        except Exception as error:
            status = (failure := self._failed(error)).status
            if not started:
                await failure.response()(scope, receive, send)
        finally:
            self._count(scope["path"], status)
        return None

    def _check_caller(self, headers: Headers, path: str) -> None:
        host, key = headers.get("host", ""), self._settings.api_key
        # Any web page can reach a loopback port, through a name of its own that resolves to it.
        if self._settings.on_loopback and not is_loopback(_host_name(host)):
            raise ApiError(403, "The Host header must be localhost or a loopback address.")
        if headers.get("origin", f"http://{host}").partition("://")[2] != host:
            raise ApiError(403, "This server takes no cross-origin calls.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if (key and path != HEALTH_PATH) and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.strip().encode(), key.encode())
        ):
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def _read(self, request: Request, cleanup: ExitStack) -> bytearray:
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        cleanup.callback(self._let_go, body)
        _check_size(declared)
        try:
            async with asyncio.timeout(CLIENT_SECONDS):
                async for chunk in request.stream():
                    _check_size(len(body) + len(chunk))
                    if self._held_bytes + len(chunk) > MAX_HELD_BYTES:
                        raise busy()
                    body += chunk
                    self._held_bytes += len(chunk)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {CLIENT_SECONDS} s.") from None
        return body

    def _let_go(self, body: bytearray) -> None:
        self._held_bytes -= len(body)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = False

        async def noting_the_end(message: Message) -> None:
            nonlocal sent
            sent = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        # After the body, all that a server can pass on is the end of the exchange.
        left = asyncio.ensure_future(receive())
        answer = asyncio.ensure_future(self._app(scope, asyncio.Future, noting_the_end))
        try:
            await asyncio.wait([left, answer], return_when=asyncio.FIRST_COMPLETED)
            if not (answer.done() or sent):
                raise ClientDisconnect
            await answer
        finally:
            left.cancel()
            answer.cancel()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MB.")


def _host_name(header: str) -> str:
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return ""
    return parts.hostname or "" if parts.netloc == header and "@" not in header else ""
