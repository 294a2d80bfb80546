"""One Ray Data stream, whose rows are calls and whose actors each hold the model.

A dataset cannot read from the program that runs it, and a job's input may be a pipe. So the calls
reach the dataset's first stage through Ray's own queue. Ray Data hands them to the actors, runs
one again if its actor dies, and keeps their order.
"""

import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow
import ray
import ray.data
from ray.util.annotations import RayDeprecationWarning
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.queue import Queue
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engram_deploy.cluster.placement import Share
from engram_deploy.errors import BackendError
from engram_deploy.runtimes import Model

_PLACING_SECONDS = 60
_RETRIES = 3  # a call that kills every actor that takes it must not be tried for ever


@dataclass
class Answer:
    results: list[list[Any]]  # the parts made of each task, up to the first that failed
    error: Exception | None
    warnings: list[str]
    seconds: float


class Stream:
    def __init__(self, load: Callable[[], Model], replicas: int, share: Share) -> None:
        # Removing this is the one sure way to end the actors, which may outlive their dataset.
        self._places = placement_group(
            [{"CPU": share.cpus, "GPU": share.gpus}] * replicas, "SPREAD"
        )
        if not self._places.wait(_PLACING_SECONDS):
            remove_placement_group(self._places)
            raise BackendError(f"Ray no longer has room for {replicas:,} replicas.")
        self._calls = Queue(actor_options={"num_cpus": 0})
        first = ray.data.from_blocks([_row(b"")])
        context = first.context
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1  # each row is passed on at once, as a block of its own
        context.execution_no_progress_timeout_s = -1  # a pipe may be silent for any time
        context.enable_progress_bars = context.print_on_execution_start = False
        context.max_consecutive_actor_init_deaths = _RETRIES * replicas
        # Ray has no other way yet to limit retries than the one that it warns of.
        with warnings.catch_warnings(action="ignore", category=RayDeprecationWarning):
            # What was taken from the queue cannot be read again, so that stage is never repeated.
            calls = first.map_batches(
                partial(_read, self._calls), batch_format="pyarrow", num_cpus=0, max_retries=0
            )
            self._dataset = calls.map_batches(
                Replica,
                fn_constructor_args=[load],
                batch_size=1,  # a row is a whole call, and Ray gives no GPU without a size
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=replicas, max_tasks_in_flight_per_actor=2),
                num_cpus=share.cpus,
                num_gpus=share.gpus,
                max_task_retries=_RETRIES,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._places),
            )
        self._answers = self._blocks()

    def send(self, call: bytes) -> None:
        """`call` is a pickle of a function of a model and a task, and of a list of tasks."""
        self._calls.put(call)

    def receive(self) -> Answer:
        """The answer to the oldest call that has had none."""
        return pickle.loads(_content(next(self._answers)))

    def close(self) -> None:
        self._calls.shutdown(force=True)
        self._answers.close()
        remove_placement_group(self._places)

    def _blocks(self) -> Any:
        for bundle in self._dataset.iter_internal_ref_bundles():
            yield from filter(len, ray.get(list(bundle.block_refs)))


class Replica:
    def __init__(self, load: Callable[[], Model]) -> None:
        self._model: Model | Exception
        with warnings.catch_warnings(record=True) as caught:
            try:
                self._model = load()
            except Exception as error:
                self._model = error
        self._warnings = [str(warning.message) for warning in caught]

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        """An error travels as a value, because Ray would wrap it and add its traceback."""
        answer, start = Answer([], None, self._warnings, 0), time.perf_counter()
        try:
            if isinstance(self._model, Exception):
                raise self._model
            work, tasks = pickle.loads(_content(block))
            for task in tasks:
                answer.results.append(list(work(self._model, task)))
        except Exception as error:
            answer.error = _picklable(error)
        answer.seconds = time.perf_counter() - start
        return _row(pickle.dumps(answer))


def _read(calls: Queue, _: pyarrow.Table) -> Iterator[pyarrow.Table]:
    while True:
        yield _row(calls.get())


def _row(content: bytes) -> pyarrow.Table:
    return pyarrow.table({"content": pyarrow.array([content], pyarrow.large_binary())})


def _content(block: pyarrow.Table) -> bytes:
    (content,) = block["content"].to_pylist()
    return content


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
