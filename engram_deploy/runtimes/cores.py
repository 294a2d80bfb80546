"""How much of the machine this process may use. ONNX Runtime and Ray would count the host's."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def default_threads() -> int:
    """ONNX Runtime reads its variable only where it is given no count, so it is honoured here."""
    asked = os.environ.get("ORT_INTRA_OP_NUM_THREADS", "").strip()
    return int(asked) if asked.isdecimal() and int(asked) else usable_cores()


def usable_cpus() -> int:
    """As Ray counts them: a core with two hardware threads is two."""
    return _within_quota(len(_allowed_cpus()))


def usable_cores() -> int:
    """Physical ones."""
    cpus, folder = _allowed_cpus(), _ROOT / "sys/devices/system/cpu"
    try:
        cores = len({(folder / f"cpu{n}/topology/thread_siblings_list").read_text() for n in cpus})
    except OSError:  # only Linux says which CPUs share a core
        logical = psutil.cpu_count() or 1
        cores = len(cpus) * (psutil.cpu_count(logical=False) or logical) // logical
    return _within_quota(cores)


def _allowed_cpus() -> list[int]:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):  # macOS has none
        return process.cpu_affinity()
    return list(range(psutil.cpu_count() or 1))


def _within_quota(count: int) -> int:
    """It rounds down, since every thread waits for one that the system has throttled."""
    for group in _control_groups():
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # versions 2 and 1
            with suppress(OSError, ValueError):
                quota, period = " ".join((group / name).read_text() for name in names).split()
                if quota.isdecimal():  # no limit is "max" or -1
                    count = min(count, int(quota) // int(period))
    return max(1, count)


def _control_groups() -> list[Path]:
    """The process's own and all above them. A container may see its own as the top one."""
    groups = []
    with suppress(OSError, ValueError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                top = _ROOT / "sys/fs/cgroup" / ("cpu" if controllers else "")
                own = Path(name.lstrip("/"))
                groups += [top / group for group in (own, *own.parents)]
    return groups
