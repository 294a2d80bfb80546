"""The jobs on a real Ray. Starting one is slow, so each test checks a lot."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

from engram_deploy.cluster.placement import Share, largest_share
from engram_deploy.cluster.private import private_ray
from engram_deploy.errors import BackendError, pip_install
from tests.cluster.processes import (
    DECODER,
    assert_private,
    descendants,
    ray_folder,
    still_running,
)
from tests.genomics.genomes import GENOME, write_fasta
from tests.server.servers import wait_until


def test_a_job_on_a_private_ray_survives_a_killed_worker(cli, tmp_path):
    records = {f"r{i}": GENOME["chrM"][i : i + 100] for i in range(900)}
    fasta = write_fasta(tmp_path / "r.fa", records | {"long": "N".join([GENOME["chrM"]] * 2)})
    local = cli("score", DECODER, fasta, "--threads", 1, "--bedgraph", tmp_path / "local")
    text, cut = fasta.read_text(), fasta.read_text().index(">r600")
    # Ray's workers would import this, and anyone may have put it in the current folder.
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit")
    command = [sys.executable, "-uPm", "engram_deploy", "score", DECODER, "-", "--replicas", "2"]
    variables = {"RAY_ADDRESS": "127.0.0.1:1", "RAY_USAGE_STATS_ENABLED": "1"}
    with (
        ThreadPoolExecutor(1) as feeder,
        subprocess.Popen(
            [*command, "--bedgraph", "spread"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            env=os.environ | variables,
        ) as job,
    ):
        try:
            feeder.submit(job.stdin.write, text[:cut])
            feeder.submit(job.stdin.flush)
            out = job.stdout.readline()  # results come while the pipe is still open
            assert out, job.stderr.read()
            assert_private(job.pid)
            started, folder = descendants(job.pid), ray_folder(job.pid)
            wait_until(lambda: len(descendants(job.pid, "ray::MapWorker")) == 2)
            workers = descendants(job.pid, "ray::MapWorker")
            assert workers[0].environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            workers[0].suspend()  # so that it holds work when it dies
            feeder.submit(job.stdin.write, text[cut:])
            feeder.submit(job.stdin.close)
            time.sleep(0.5)
            workers[0].kill()
            out += job.stdout.read()
            assert (job.wait(), out) == (0, local.out)
            assert job.stderr.read() == "Starting Ray...\n" + local.err
        finally:
            job.kill()
    assert (tmp_path / "spread").read_bytes() == (tmp_path / "local").read_bytes()
    assert not still_running(started) and not folder.exists()


def test_options_are_refused_before_ray_starts(cli, tmp_path):
    fasta = write_fasta(tmp_path / "r.fa", GENOME)
    for bundle, options, message in [
        (DECODER, ["--replicas", 0], "replicas must be"),
        (DECODER, ["--ray-address", "auto"], "needs --replicas"),
        (DECODER, ["--replicas", 2, "--device", 1], "CUDA_VISIBLE_DEVICES"),
        (DECODER, ["--replicas", 2, "--ray-address", "ray://127.0.0.1:1"], "HOST:PORT"),
        (tmp_path, ["--replicas", 2], "is not a bundle"),
    ]:
        result = cli("score", bundle, fasta, *options)
        assert result.status == 2 and message in result.err and "Starting Ray" not in result.err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        result = cli("score", DECODER, fasta, "--replicas", 2, "--ray-address", address)
    assert result.status == 2 and f"No Ray cluster answers at {address}" in result.err


def test_a_private_ray_has_only_the_cpus_that_this_process_may_use(monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0], raising=False)
    with private_ray(start := Mock()):
        assert start.call_args.kwargs["num_cpus"] == 1


def test_a_missing_ray_says_what_to_install(cli, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("engram_deploy.cluster")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("score", DECODER, "-", "--replicas", 2)
    assert result.status == 2 and pip_install("ray") in result.err


@pytest.mark.parametrize(
    ("nodes", "replicas", "gpus", "threads", "cpus"),
    [
        ([(16, 0)], 3, 0, None, 5),
        ([(16, 0)], 3, 0, 2, 2),
        ([(4, 0)], 2, 0, 4, 2),
        ([(16, 0), (4, 0)], 5, 0, None, 4),
        ([(64, 0), (8, 2)], 2, 1, None, 4),
        ([(2, 0)], 3, 0, None, None),
        ([(64, 0), (8, 2)], 3, 1, None, None),
    ],
)
def test_replicas_share_the_cores_and_get_a_gpu_each(nodes, replicas, gpus, threads, cpus):
    nodes = [{"CPU": cores, "GPU": cards} for cores, cards in nodes]
    if cpus:
        assert largest_share(nodes, replicas, gpus, threads) == Share(cpus, gpus)
    else:
        with pytest.raises(BackendError, match="room for 2 of the 3 replicas"):
            largest_share(nodes, replicas, gpus, threads)
