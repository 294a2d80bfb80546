"""Copies of a model on Ray Data, which the genome jobs take in place of a loaded one."""

import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

from ray.exceptions import RayError

from engram_deploy.bundle import PathLike
from engram_deploy.cluster.connection import connected
from engram_deploy.cluster.dataset import Answer, Stream
from engram_deploy.cluster.placement import Share, check_options, place
from engram_deploy.cluster.source import Source
from engram_deploy.errors import BackendError, EngramDeployError, InputError
from engram_deploy.options import BackendName
from engram_deploy.progress import note, progress
from engram_deploy.runtimes import Model, load
from engram_deploy.runtimes.text import open_codec, required
from engram_deploy.runtimes.text.codec import Codec

_CALLS_AHEAD = 4  # for each replica; this is what bounds the memory
_CALL_SECONDS, _MAX_TASKS = 0.25, 256  # quick tasks share a call, since each call has a cost
_RESTARTS = 2  # of the whole stream, with no answer between them


@dataclass
class _Call:
    content: bytes
    answer: Answer | None = None


class Replicas:
    """For `score`, `variants`, `embed` and `predict`, from one thread. Close it, or use `with`.

    It starts a private Ray, unless there is a `ray_address` or this process has called `ray.init`.
    """

    def __init__(
        self,
        bundle: PathLike,
        replicas: int,
        ray_address: str | None = None,
        backend: BackendName = "auto",
        threads: int | None = None,
    ) -> None:
        check_options(replicas, threads)
        source, self.bundle = Source.find(bundle)
        self.max_length = self.bundle.manifest.options.max_length
        self._codec, self._replicas = open_codec(self.bundle), replicas
        self._unanswered: deque[_Call] = deque()
        self._warned: set[str] = set()
        with ExitStack() as stack:
            stack.enter_context(connected(ray_address))
            share = place(replicas, backend, threads)
            self._open = partial(
                Stream, partial(_load, source, backend, threads, share), replicas, share
            )
            self._stream: Stream | None = self._open()
            stack.callback(self._close_stream)
            with progress("Loading the model"):
                (self.backend,) = self._ask(_backend)
            if backend == "auto":
                note(f"Backend: {self.backend}")
            self._stack = stack.pop_all()

    def text_codec(self) -> Codec:
        return required(self._codec)

    def check_causal(self) -> None:
        self._ask(_check_causal)

    def map[Kept, Sent, Part](
        self, work: Callable[[Model, Sent], Iterable[Part]], tasks: Iterable[tuple[Kept, Sent]]
    ) -> Iterator[tuple[Kept, Iterable[Part]]]:
        """Like a loop over `tasks`, even in that an error comes after the results before it."""
        waiting, size = iter(tasks), 1
        sent: deque[tuple[list[Kept], _Call]] = deque()
        failure: Exception | None = None
        while True:
            while not failure and len(sent) < _CALLS_AHEAD * self._replicas:
                taken, failure = _take(waiting, size)
                if not taken:
                    break
                call = self._send(pickle.dumps((work, [task for _, task in taken])))
                sent.append(([kept for kept, _ in taken], call))
            if not sent:
                break
            kept, call = sent.popleft()
            while (answer := call.answer) is None:
                self._receive()
            yield from zip(kept, answer.results, strict=False)
            if answer.error:
                raise answer.error
            fitting = int(len(kept) * _CALL_SECONDS / max(answer.seconds, 1e-6))
            size = max(1, min(fitting, 2 * len(kept), _MAX_TASKS))
        if failure:
            raise failure

    def close(self) -> None:
        """Ends the replicas, and Ray too if it was started for them."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, question: Callable[[Model, None], Iterable[Any]]) -> Any:
        ((_, parts),) = self.map(question, [(None, None)])
        return parts

    def _send(self, content: bytes) -> _Call:
        self._unanswered.append(call := _Call(content))
        # A broken stream fails when it is read too, and is replaced then.
        with suppress(RayError):
            self._current().send(content)
        return call

    def _receive(self) -> None:
        """Ray Data survives the death of a replica, but not that of what feeds them."""
        for attempt in range(_RESTARTS + 1):
            try:
                if attempt:
                    self._close_stream()
                    self._stream = self._open()
                    for call in self._unanswered:
                        self._stream.send(call.content)
                answer = self._current().receive()
                break
            except EngramDeployError:
                raise
            except Exception as error:  # not all of Ray's errors are of its own classes
                cause = type(error).__name__
        else:
            self._close_stream()
            raise BackendError(
                f"Ray's workers keep dying ({cause}). They may be out of memory: try fewer "
                "replicas, or a smaller --window."
            )
        self._unanswered.popleft().answer = answer
        for message in answer.warnings:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=2)

    def _current(self) -> Stream:
        if self._stream is None:
            raise InputError("These replicas are closed.")
        return self._stream

    def _close_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()


def _take(items: Iterator[Any], count: int) -> tuple[list[Any], Exception | None]:
    """Up to `count` of them, and the error that cut them short."""
    taken: list[Any] = []
    try:
        for item in islice(items, count):
            taken.append(item)
    except Exception as error:
        return taken, error
    return taken, None


def _load(source: Source, backend: BackendName, threads: int | None, share: Share) -> Model:
    """Ray shows a replica only its own GPU, as device 0."""
    return load(
        source.folder(), backend, threads or share.threads(), share_weights=share.has_neighbours
    )


def _backend(model: Model, _: None) -> tuple[str]:
    return (model.backend,)


def _check_causal(model: Model, _: None) -> tuple[()]:
    model.check_causal()
    return ()
