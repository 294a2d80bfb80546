"""Starting or joining Ray, without its noise and without its effects on this process."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import auto_init_hook, ray_constants
from ray.exceptions import AuthenticationError
from ray.job_config import JobConfig

from engram_deploy.cluster.private import environment, private_ray
from engram_deploy.errors import BackendError, InputError
from engram_deploy.progress import note
from engram_deploy.server.settings import is_loopback

_CONNECT_SECONDS = 10


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the cluster at `address`, or else to a private Ray, which ends with the block.

    A program that has called `ray.init` itself keeps that connection, just as it is.
    """
    if ray.is_initialized():
        if address is not None:
            raise InputError("This process is connected to Ray already. Leave out the address.")
        yield
        return
    # Or one of Ray's own threads could start a new Ray, with its defaults, after this one ends.
    auto_init_hook.enable_auto_connect = False
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        stack.enter_context(environment(RAY_USAGE_STATS_ENABLED="0"))
        if address is None:
            note("Starting Ray...")
            stack.enter_context(private_ray(_start))
        else:
            stack.callback(ray.shutdown)
            _join(address)
        yield


def _join(address: str) -> None:
    host = "" if address == "auto" else _reached_host(address)
    try:
        # Ray would replace a loopback address with this machine's public one.
        with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", not is_loopback(host)):
            _start(address=address)
    except AuthenticationError:
        raise BackendError(
            f"The Ray cluster at {address} needs its token. Set RAY_AUTH_TOKEN to it or, if the "
            "cluster has none, set RAY_AUTH_MODE=disabled."
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise BackendError(
            f"Cannot join a Ray cluster at {address}. This must run on one of its nodes, with the "
            f"same versions of Ray and Python. {str(error).strip()}"
        ) from None


def _reached_host(address: str) -> str:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InputError(
            f"--ray-address takes the HOST:PORT of a cluster's head, or auto, not {address!r:.80}."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BackendError(f"No Ray cluster answers at {address}: {reason}.") from None
    return host.strip("[]")


def _start(**options: Any) -> None:
    # Workers would import from the current folder, to which other users may be able to write.
    job = JobConfig(_client_job=not {"", str(Path.cwd())} & set(sys.path))
    with (
        _without_stderr(),
        patch("ray._private.utils.set_sigterm_handler"),
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        patch("ray._private.worker.listen_error_messages"),  # it prints among a job's results
        # Ray would record the command line, which may hold the API key.
        patch("ray._private.utils.get_entrypoint_name", return_value="engram-deploy"),
    ):
        ray.init(**options, job_config=job, configure_logging=False, log_to_driver=False)


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Ray's compiled code writes there until it has a log file, whatever its level."""
    with Path(os.devnull).open("wb") as nowhere:
        saved = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@contextmanager
def _quiet() -> Iterator[None]:
    """What goes wrong is raised too. Ray's libraries each have handlers of their own."""
    loggers = [logging.getLogger(name) for name in ("ray", "ray.data", "ray.serve")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        with environment(RAY_BACKEND_LOG_LEVEL=os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
