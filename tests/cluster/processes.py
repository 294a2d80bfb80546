"""Looking at the processes of a Ray that a test has started."""

import ipaddress
from contextlib import suppress
from pathlib import Path

import psutil

from tests.conftest import DATA

DECODER = DATA / "bundles" / "format-5"


def descendants(pid=None, title=""):
    """Ray gives each of its workers a title that says what it runs."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith(title):
                found.append(process)
    return found


def still_running(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def ray_folder(pid=None):
    (server,) = (process for process in descendants(pid) if process.name() == "gcs_server")
    (logs,) = (part for part in server.cmdline() if part.startswith("--log_dir="))
    return Path(logs.partition("=")[2]).parents[2]


def assert_private(pid):
    """Every socket is on loopback, the files are the user's alone, and there is no dashboard."""
    processes = [psutil.Process(pid), *descendants(pid)]
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in "".join(process.cmdline())
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert ray_folder(pid).stat().st_mode & 0o777 == 0o700
