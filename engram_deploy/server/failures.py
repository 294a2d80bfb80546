"""Errors in OpenAI's form."""

import json
import logging
import traceback
from dataclasses import dataclass

from fastapi import Response

from engram_deploy.errors import BackendError, BundleError, InputError, OutOfMemoryError
from engram_deploy.progress import escape_controls

FILES_CHANGED = "The model's files have changed. The server must be restarted."
_LOG = logging.getLogger("engram_deploy")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def body(self) -> bytes:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        fields = {"message": self.message, "type": _TYPES.get(self.status, usual)}
        return json.dumps({"error": fields | {"param": self.param, "code": self.code}}).encode()

    def response(self) -> Response:
        return Response(self.body(), self.status, _HEADERS.get(self.status), "application/json")


def busy() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")


def as_api_error(error: Exception) -> ApiError:
    """Logs what is the server's own fault, in words that cannot hold a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, BackendError | BundleError):
        _LOG.error("%s", escape_controls(str(error)))
        if isinstance(error, BundleError):  # its message names the server's files
            return ApiError(500, FILES_CHANGED)
        return ApiError(503 if isinstance(error, OutOfMemoryError) else 500, str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    _LOG.error("A bug in engram-deploy raised %s:\n%s", type(error).__name__, frames)
    return ApiError(500, "The server failed. This is a bug in engram-deploy; its log says where.")
