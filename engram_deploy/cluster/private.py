"""A Ray of our own on this machine, which only this user can reach, and which calls no one.

`ray.init` has no options for some of this, so a few of Ray's own names are replaced while it runs.
If a later Ray lacks one of them, that is an error, and Ray is not started.
"""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import DEFAULT, patch

import psutil
import ray
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from engram_deploy.runtimes.backends.shared_weights import remove_unused_copies
from engram_deploy.runtimes.cores import usable_cpus

_OBJECT_STORE_BYTES = 512 << 20  # only what is on its way to or from a replica is kept there
_DYING_SECONDS = 5
_LONGEST_TEMP_FOLDER = 20  # Ray puts sockets deep inside it, and their paths have a limit


@contextmanager
def private_ray(start: Callable[..., None]) -> Iterator[None]:
    """`start` passes its options to `ray.init`. At the end, no process or file of it is left."""
    with ExitStack() as stack:
        short = os.name == "nt" or len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
        # Only its owner can enter this, and other programs do not look in it for a Ray to join.
        made = tempfile.TemporaryDirectory(
            prefix="ray-", dir=None if short else "/tmp", ignore_cleanup_errors=True
        )
        folder = str(Path(stack.enter_context(made), "r"))  # Ray opens this one to everyone
        stack.callback(_reread_token)
        variables = environment(
            RAY_AUTH_MODE="token",  # any user of this machine can connect to loopback
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on every system, this means loopback only
            RAY_REDIS_ADDRESS=None,
        )
        stack.enter_context(variables)
        _reread_token()
        for replaced in (
            # Under `uv run`, Ray would copy the current folder and install it for each worker.
            patch.multiple(
                ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
            ),
            # Even with no dashboard and no usage reports, the API server asks three clouds'
            # metadata addresses where it is. The two monitors only cost time and memory.
            patch.multiple(
                Node, start_api_server=DEFAULT, start_monitor=DEFAULT, start_log_monitor=DEFAULT
            ),
            # The node's agent then opens no port, where it would take jobs and give out logs.
            patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
        ):
            stack.enter_context(replaced)
        if sys.platform == "linux":  # where they end with this process, whatever their group
            # `timeout` signals a whole group, and Ray would die under the running requests.
            apart = partial(services.ConsolePopen, process_group=0)
            stack.enter_context(patch.object(services, "ConsolePopen", apart))
        stack.callback(remove_unused_copies)  # replicas are killed, and cannot do so themselves
        stack.callback(_stop, folder)
        start(
            address="local",  # whatever RAY_ADDRESS says, and whatever else is running
            include_dashboard=False,
            num_cpus=usable_cpus(),
            object_store_memory=_OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # Ray would ask a metadata address about any that it found
            _temp_dir=folder,
            _system_config={
                "enable_metrics_collection": False,
                "enable_worker_prestart": False,  # or each core gets an idle process
                "prestart_worker_first_driver": False,
            },
        )
        yield


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Sets these variables for a while. None removes one."""

    def assign(variables: dict[str, str | None]) -> None:
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


def _reread_token() -> None:
    """Ray reads the environment once, which may have been before it was changed."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _stop(folder: str) -> None:
    """Ray's shutdown does not wait for workers, and knows nothing of a start that was cut short."""
    started = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    try:
        ray.shutdown()
    finally:
        for process in started:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _DYING_SECONDS
        while any(map(_is_alive, started)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    """An orphan stays a zombie until the system's first process gets round to it."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
