"""Serve's HTTP proxy, at just the address that was asked for. A cluster has only one."""

import errno
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client

from engram_deploy.errors import BackendError, InputError
from engram_deploy.progress import note

LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_SILENT_SECONDS = 30
_LINGERING_SECONDS = 65  # for how long the system keeps the port of a closed connection
# By default, the replicas on the proxy's own node would get every request until they were full.
_EVEN_ROUTING = {f"RAY_SERVE_PROXY_PREFER_LOCAL_{place}_ROUTING": "0" for place in ("NODE", "AZ")}


@contextmanager
def proxy_at(host: str, port: int, shared: bool) -> Iterator[int]:
    """Yields the port. On a `shared` cluster, it leaves Serve running if anyone else uses it."""
    (own,) = (n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
    if "node:__internal_head__" not in own["Resources"]:
        raise BackendError("Run `serve` on the cluster's head node, which is where Ray listens.")
    if client := _get_global_client(raise_if_no_controller_running=False):
        yield _running_port(client.get_serve_details(), client.http_config, host, port)
        return
    port = free_port(host, port)
    try:
        try:
            serve.start(
                "HeadOnly",
                {"host": host, "port": port},
                logging_config=LOGGING,
                controller_options={"runtime_env": {"env_vars": _EVEN_ROUTING}} if shared else None,
            )
        except (RayError, TimeoutError) as error:
            reason = str(error).strip().splitlines()[-1]
            raise BackendError(f"Ray Serve cannot start on {host}, port {port}: {reason}") from None
        yield port
    finally:
        if shared and not applications():
            serve.shutdown()


def applications() -> dict[str, Any]:
    """Like `serve.status`, which would wait for ever on a Ray that has died."""
    client: Any = _get_global_client()
    details = client._controller.get_serve_instance_details.remote()
    return cast(Any, ray.get(details, timeout=_SILENT_SECONDS))["applications"]


def free_port(host: str, port: int) -> int:
    """`port`, or for 0 any, once Ray could listen there."""
    deadline = None
    while True:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.socket(family) as trial:
                trial.bind((host, port))
                return trial.getsockname()[1]
        except (OSError, OverflowError, TypeError) as error:
            with socket.socket(family) as trial:
                trial.settimeout(1)
                in_use = getattr(error, "errno", None) == errno.EADDRINUSE
                lingers = in_use and trial.connect_ex((host, port)) == errno.ECONNREFUSED
            if not lingers or (deadline and time.monotonic() > deadline):
                reason = getattr(error, "strerror", None) or error
                raise InputError(f"Cannot listen on {host}, port {port}: {reason}.") from None
        # Unlike most servers, Ray does not ask to reuse a port that an earlier one has just left.
        if deadline is None:
            note(f"Waiting up to a minute for port {port}, which was in use a moment ago...")
            deadline = time.monotonic() + _LINGERING_SECONDS
        time.sleep(0.5)


def _running_port(details: dict[str, Any], options: Any, host: str, port: int) -> int:
    """Serve would ignore our options, and let a new application replace one of the same name."""
    if not details["proxies"] or options.root_path or options.ssl_certfile:
        raise BackendError(
            "Ray Serve already runs on this cluster, but with no proxy, under a root path or with "
            "TLS. Shut it down, or use another cluster."
        )
    if options.host != host or port not in (0, options.port):
        raise BackendError(
            f"Ray Serve already listens on {options.host}, port {options.port} of this cluster, "
            "and it has only one address. Give that --host and --port, or shut it down."
        )
    for name, application in details["applications"].items():
        if (route := application["route_prefix"] or "/none").split("/")[1] in ("", "v1"):
            raise BackendError(
                f"The application {name!r} already has the route {route} on this cluster. If it "
                f"is no longer wanted, remove it with `ray.serve.delete({name!r})`."
            )
    if details["proxy_location"] != "HeadOnly":
        note("Ray Serve already runs on this cluster, and listens on its other nodes too.")
    return options.port
