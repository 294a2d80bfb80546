"""The server on Ray Serve. Each replica runs the app that `serve` runs alone."""

import dataclasses
import json
import re
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray.exceptions import RayError
from ray.serve._private import replica as ray_replica
from ray.serve.config import BackpressureConfig
from ray.serve.schema import ApplicationStatus

from engram_deploy.cluster.connection import connected
from engram_deploy.cluster.placement import Share, check_options, place
from engram_deploy.cluster.proxy import LOGGING, applications, free_port, proxy_at
from engram_deploy.cluster.source import Source
from engram_deploy.errors import BackendError, EngramDeployError
from engram_deploy.progress import note, progress
from engram_deploy.runtimes.backends.base import Limits
from engram_deploy.runtimes.self_check import warn_if_unverified
from engram_deploy.server.app import create_app, load_served
from engram_deploy.server.process import announce
from engram_deploy.server.settings import ServerSettings, is_loopback

_SPARE_REQUESTS = 256  # past what the app admits, so that it is the app that refuses them
_REFUSAL = "The model was refused: "
_POLL_SECONDS = 0.1


def serve_replicas(settings: ServerSettings, replicas: int, ray_address: str | None) -> None:
    """Returns after SIGTERM or Ctrl-C, once the running requests have finished."""
    check_options(replicas, settings.threads, settings.device)
    source, bundle = Source.find(settings.bundle)
    warn_if_unverified(bundle)  # no one sees what a replica warns of
    shared = ray_address is not None
    if not shared:
        free_port(settings.host, settings.port)  # now, and not after Ray has started
    with connected(ray_address):
        try:
            with proxy_at(settings.host, settings.port, shared) as port:
                share = place(replicas, settings.backend, settings.threads)
                _serve(dataclasses.replace(settings, port=port), source, replicas, share)
        except RayError as error:
            raise BackendError(f"Ray has stopped working ({type(error).__name__}).") from None


class Replica:
    def __init__(self, settings: ServerSettings, source: Source, share: Share) -> None:
        _stay_on_loopback()
        try:
            folder, threads = source.folder(), settings.threads or share.threads()
            own = serve.get_replica_context().replica_id.unique_id
            settings = dataclasses.replace(settings, threads=threads, replica=own)
            model = load_served(settings, folder, share.has_neighbours)
            self._own_app = create_app(model, settings)
        except (EngramDeployError, OSError, MemoryError) as error:
            # Serve passes on only the text of a traceback, in which the message must be found.
            raise RuntimeError(_REFUSAL + json.dumps(str(error))) from None

    def __serve_build_asgi_app__(self) -> Any:
        return self._own_app


def _stay_on_loopback() -> None:
    """Serve opens a port in each replica on every address, even if its node is on loopback."""
    if is_loopback(node := ray.util.get_node_ip_address()):
        add_port, address = ray_replica.add_port_to_grpc_server, build_address(node, 0)
        ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def _serve(settings: ServerSettings, source: Source, replicas: int, share: Share) -> None:
    most = (settings.max_batch or Limits.max_batch) + settings.max_queue + _SPARE_REQUESTS
    deployment = serve.deployment(
        num_replicas=replicas,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        max_ongoing_requests=most,
        max_queued_requests=most,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        graceful_shutdown_timeout_s=settings.grace_seconds,
        graceful_shutdown_wait_loop_s=_POLL_SECONDS,
        health_check_period_s=1,
        logging_config=LOGGING,
    )(serve.ingress()(Replica))
    name = f"engram-deploy-{secrets.token_hex(4)}"  # which can replace no one else's
    target = serve.RunTarget(deployment.bind(settings, source, share), name)
    try:
        with progress("Starting the replicas"):
            serve.run_many([target], wait_for_applications_running=False)
            while not _is_running(name):
                time.sleep(_POLL_SECONDS)
        with _noting_signals() as received:
            announce(settings, settings.port)
            while not received:
                _application(name)
                time.sleep(5 * _POLL_SECONDS)
        note("Finishing the running requests...")
    finally:
        if not isinstance(sys.exception(), RayError):
            serve.delete(name, _blocking=False)  # or it would give up after a minute
    while name in applications():
        time.sleep(_POLL_SECONDS)


def _application(name: str) -> dict[str, Any]:
    if (application := applications().get(name)) is None:
        raise BackendError(f"The application {name} was removed from Ray Serve.")
    return application


def _is_running(name: str) -> bool:
    """Serve would go on restarting a replica that cannot load the model."""
    application = _application(name)
    parts = [application, *application["deployments"].values()]
    messages = "\n".join(part["message"] for part in parts).strip()
    if refusal := re.search(f'{_REFUSAL}(".*")', messages):
        raise BackendError(json.loads(refusal[1]))
    if application["status"] == ApplicationStatus.DEPLOY_FAILED:
        reason = messages.rpartition("\n")[2]
        raise BackendError(f"The replicas cannot start: {reason}")
    return application["status"] == ApplicationStatus.RUNNING


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """After the block, a signal has its usual effect, and so a second one cuts requests off."""
    received: list[int] = []
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
