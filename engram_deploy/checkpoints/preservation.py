"""Leaving a user's live module as it was found, whatever its forward pass or a trace does to it."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from engram_deploy.checkpoints.shared_state import SharedState

# Steps from a module to state of its own: a hook's dict, the hook, its closure, a cell, a dict.
# Further out lie things that it merely refers to, such as a trainer and its data.
_REACH = 6
_SMALL_TENSOR = 1 << 16  # counters and running statistics, which may be updated in place
_CONTAINERS = dict | list | set | deque | SimpleNamespace
_Undo = Callable[[], None]


@contextmanager
def preserve_state(module: nn.Module) -> Iterator[None]:
    """Puts `module` in eval mode. On leaving, undoes that and every other change to its state.

    Global variables are the whole program's. They lose only the tensors that this thread put there.
    """
    reached = _reachable(module.modules(), lambda item: True)
    shared = _reachable(
        _globals_among(reached), lambda item: not callable(item) and not isinstance(item, Tensor)
    )
    undo = [
        step for key, item in reached.items() if key not in shared and (step := _snapshot(item))
    ]
    shared_state = SharedState(shared.values())
    try:
        # A compiled module would be compiled again for each of the many shapes.
        with (
            torch.no_grad(),
            torch.random.fork_rng([]),
            torch.compiler.set_stance("force_eager"),
            shared_state if shared else nullcontext(),
        ):
            module.eval()
            yield
    finally:
        for step in undo:
            step()
        shared_state.remove_own_tensors()


def _reachable(roots: Iterable[object], wanted: Callable[[object], bool]) -> dict[int, Any]:
    """What is within reach of `roots`, by identity."""
    seen: dict[int, Any] = {}
    waiting = deque((root, _REACH) for root in roots)
    while waiting:
        item, reach = waiting.popleft()
        if not isinstance(item, str | int | float | None) and id(item) not in seen and wanted(item):
            seen[id(item)] = item
            waiting.extend((part, reach - 1) for part in (_parts(item) if reach else ()))
    return seen


def _globals_among(items: dict[int, Any]) -> list[Any]:
    """The containers that are global variables of the script, or of the code behind `items`."""
    homes = {"__main__", *(type(item).__module__ for item in items.values())}
    spaces = [vars(sys.modules[name]) for name in homes if name in sys.modules]
    spaces += [item.__globals__ for item in items.values() if isinstance(item, FunctionType)]
    values = (value for space in {id(s): s for s in spaces}.values() for value in [*space.values()])
    return [value for value in values if id(value) in items and isinstance(value, _CONTAINERS)]


def _snapshot(item: Any) -> _Undo | None:
    if isinstance(item, dict):
        return partial(_restore_dict, item, dict(item))
    if isinstance(item, list | set | deque):
        return partial(_restore_collection, item, list(item))
    if isinstance(item, CellType) and (contents := _parts(item)):
        return partial(setattr, item, "cell_contents", *contents)
    if type(item) is Tensor and item.numel() <= _SMALL_TENSOR and not item.is_inference():
        return partial(_restore_tensor, item, item.detach().clone(), item._version)
    return None


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, list | set | deque | tuple):
        return list(item)
    if isinstance(item, CellType):
        with suppress(ValueError):  # an empty cell
            return [item.cell_contents]
    if isinstance(item, MethodType):
        return [item.__self__]
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, FunctionType):  # a script's hooks share state through its globals too
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        shared = [value for value in named if isinstance(value, _CONTAINERS)]
        return [*(item.__closure__ or ()), *(item.__defaults__ or ()), *shared]
    # Loggers, queues and locks belong to the whole program.
    standard = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    foreign = isinstance(item, type | ModuleType | Tensor) or standard
    owned = isinstance(item, SimpleNamespace) or not foreign
    return [vars(item)] if owned and hasattr(item, "__dict__") else []


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _restore_dict(item: dict[Any, Any], before: dict[Any, Any]) -> None:
    if not (_same(item, before) and _same(item.values(), before.values())):
        item.clear()
        for key, value in before.items():
            item[key] = value


def _restore_collection(item: Any, before: list[Any]) -> None:
    if not _same(item, before):
        item.clear()
        (item.update if isinstance(item, set) else item.extend)(before)


def _restore_tensor(item: Tensor, before: Tensor, version: int) -> None:
    if item._version != version:
        item.detach().copy_(before)
