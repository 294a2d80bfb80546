"""The default thread count, on this machine and on the files of others."""

import os
import subprocess
import sys

import psutil
import pytest

from engram_deploy.cluster.placement import Share
from engram_deploy.runtimes import cores
from engram_deploy.runtimes.backends.ort_session import session_options
from tests.conftest import DATA

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's files")
V1, V2, ALL = "4:memory:/other\n3:cpu,cpuacct:/pod/job\n0::/", "0::/pod/job", range(16)


def quota_v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 50000}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 8 cores, and CPUs n and n + 8 share one."""

    def describe(allowed=ALL, groups=V2, limits=()):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = {siblings.format(n): f"{n % 8},{n % 8 + 8}" for n in ALL}
        files |= {f"sys/fs/cgroup/{name}": text for name, text in dict(limits).items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(allowed))

    monkeypatch.setattr(cores, "_ROOT", tmp_path)
    monkeypatch.delenv("ORT_INTRA_OP_NUM_THREADS", raising=False)
    return describe


@pytest.mark.parametrize(
    ("allowed", "groups", "limits", "cpus", "threads"),
    [
        (ALL, V2, {"pod/job/cpu.max": "max 100000"}, 16, 8),
        ([0, 1, 2, 3], V2, {}, 4, 4),
        ([0, 1, 8, 9], V2, {"cpu.max": "300000 100000"}, 3, 2),
        (ALL, V2, {"pod/job/cpu.max": "600000 100000", "pod/cpu.max": "350000 100000"}, 3, 3),
        (ALL, V2, {"pod/job/cpu.max": "20000 100000"}, 1, 1),
        (ALL, V1, quota_v1("pod/job", -1) | quota_v1("other", 50000), 16, 8),
        (ALL, V1, quota_v1("pod/job", 250000), 5, 5),
        (ALL, V1, quota_v1(".", 100000), 2, 2),
    ],
)
def test_affinity_and_quotas_limit_the_threads(machine, allowed, groups, limits, cpus, threads):
    machine(allowed, groups, limits)
    assert cores.usable_cpus() == cpus
    assert session_options(None).intra_op_num_threads == threads
    assert Share(cpus, 0).threads() == Share(64, 0).threads() == threads


@pytest.mark.parametrize(("variable", "threads"), [("3", 3), ("0", 8), ("", 8)])
def test_onnx_runtimes_variable_sets_the_default(machine, monkeypatch, variable, threads):
    machine()
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", variable)
    assert session_options(None).intra_op_num_threads == threads
    assert session_options(5).intra_op_num_threads == 5


def test_no_thread_leaves_the_cpu_that_the_process_was_given(monkeypatch):
    monkeypatch.delenv("ORT_INTRA_OP_NUM_THREADS", raising=False)
    script = f"""
import os
os.sched_setaffinity(0, given := {{{min(os.sched_getaffinity(0))}}})
import engram_deploy as ed
with ed.load({str(DATA / "bundles/format-5")!r}, "cpu") as model:
    model.logits([[1, 2]])
    used = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
assert all(cpus == given for cpus in used), used
"""
    subprocess.run([sys.executable, "-c", script], check=True)
