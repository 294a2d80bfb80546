"""Serving from this process, until a signal ends it."""

import signal
import socket

import uvicorn

from engram_deploy.errors import InputError
from engram_deploy.progress import note
from engram_deploy.runtimes import Model
from engram_deploy.server.app import create_app, load_served
from engram_deploy.server.settings import ServerSettings

# Longer than clients keep an idle connection, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 75


def serve(settings: ServerSettings) -> None:
    with listening_socket(settings) as listener, load_served(settings) as model:
        server = make_server(model, settings)
        # uvicorn raises its signal again when it has finished, and an orderly end is a success.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, server.handle_exit)
        announce(settings, listener.getsockname()[1])
        server.run([listener])


def make_server(model: Model, settings: ServerSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(model, settings),
        loop="asyncio",
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.grace_seconds,
    )
    return uvicorn.Server(config)


def listening_socket(settings: ServerSettings) -> socket.socket:
    """Opened before the model is, so that a port in use is reported at once."""
    address = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError, TypeError) as error:
        raise InputError(f"Cannot listen on {address[0]}, port {address[1]}: {error}.") from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def announce(settings: ServerSettings, port: int) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    note(f"Serving {settings.name} at http://{host}:{port}/v1")
