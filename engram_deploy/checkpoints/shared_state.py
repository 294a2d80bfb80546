"""Taking this thread's tensors out of containers that other threads may be writing to."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_ABSENT = object()


class SharedState(TorchFunctionMode):
    """While entered, notes each tensor that passes through an operator. A mode is per thread."""

    def __init__(self, items: Iterable[object]) -> None:
        super().__init__()
        self._own = WeakIdKeyDictionary()
        self._before: list[tuple[Any, Any]] = [
            (i, i.copy()) for i in items if isinstance(i, dict | list | deque | set)
        ]

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **kwargs or {})
        for value in tree_leaves((args, result)):
            if isinstance(value, Tensor):
                self._own[value] = None
        return result

    def remove_own_tensors(self) -> None:
        """Changes single entries, so that no write of another thread is lost."""
        for item, before in self._before:
            if isinstance(item, dict):
                self._repair_dict(item, before)
                continue
            known = set(map(id, before))
            for index, value in reversed(list(enumerate(item.copy()))):
                if id(value) in known or not self._is_own(value):
                    continue
                if isinstance(item, set):
                    item.discard(value)
                elif index < len(before) and not any(v is before[index] for v in item.copy()):
                    item[index] = before[index]  # it took this one's place
                else:
                    del item[index]

    def _repair_dict(self, item: dict[Any, Any], before: Any) -> None:
        for key, value in item.copy().items():
            if value is not before.get(key, _ABSENT) and self._is_own(value):
                if key in before:
                    item[key] = before[key]
                else:
                    del item[key]

    def _is_own(self, value: object) -> bool:
        return any(
            isinstance(leaf, FakeTensor | torch.SymInt)  # only a trace makes these
            or (isinstance(leaf, Tensor) and leaf in self._own)
            for leaf in tree_leaves(value)
        )
