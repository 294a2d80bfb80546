"""What each replica gets: a GPU where there are any, and an equal share of the cores."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import ray
from ray._private.state import available_resources_per_node

from engram_deploy.errors import BackendError, InputError
from engram_deploy.options import BackendName
from engram_deploy.runtimes.cores import usable_cores, usable_cpus
from engram_deploy.runtimes.inputs import whole_number
from engram_deploy.runtimes.model import MAX_THREADS

MAX_REPLICAS = 4096
_SETTLING_SECONDS = 5  # what an earlier job has just freed takes a moment to show as free

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Share:
    cpus: int  # as Ray counts them: a core with two hardware threads is two
    gpus: int
    has_neighbours: bool = False  # some node runs several replicas, which can share weights

    def threads(self) -> int:
        """One for each physical core. Ask on the replica's own machine."""
        usable = usable_cpus()  # a node may offer more, since Ray takes no heed of affinity
        return max(1, min(self.cpus, usable) * usable_cores() // usable)


def check_options(replicas: int, threads: int | None, device: int = 0) -> None:
    """For before Ray is started, which takes a while."""
    whole_number(replicas, "replicas", 1, MAX_REPLICAS)
    if threads is not None:
        whole_number(threads, "threads", 1, MAX_THREADS)
    if device:
        raise InputError(
            "Ray gives each replica its GPU, so --device cannot go with --replicas. Choose the "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )


def place(replicas: int, backend: BackendName, threads: int | None) -> Share:
    """Refuses what does not fit on the nodes that are up, for which Ray would wait for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(backend != "cpu" and any(node.get("GPU") for node in nodes))
    largest_share(nodes, replicas, gpus, threads)  # no waiting can help with this
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        try:
            share = largest_share(available_resources_per_node().values(), replicas, gpus, threads)
            return replace(share, has_neighbours=replicas > len(nodes))
        except BackendError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def largest_share(
    nodes: Iterable[Resources], replicas: int, gpus: int, threads: int | None
) -> Share:
    """The most CPUs, up to `threads`, with which all the replicas still fit on `nodes`."""
    free = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]

    def room(cpus: int) -> int:
        return sum(min(cores // cpus, cards if gpus else replicas) for cores, cards in free)

    for cpus in range(threads or max((cores for cores, _ in free), default=0), 0, -1):
        if room(cpus) >= replicas:
            return Share(cpus, gpus)
    needs, advice = ("a GPU and a CPU", ", or pass --backend cpu") if gpus else ("a CPU", "")
    raise BackendError(
        f"Ray has room for {room(1):,} of the {replicas:,} replicas, each of which needs {needs} "
        f"of its own. Lower --replicas{advice}."
    )
