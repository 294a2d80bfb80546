"""Calling a live decoder on ids alone, for the logits of every position, with no cache."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from engram_deploy.bundle.manifest import DecoderCall
from engram_deploy.checkpoints.live_calls import call

_USE_CACHE = "use_cache"


def without_cache(module: nn.Module, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A module's own cache may be wrong, as upstream's is, and its trace would hold that fault."""
    accepted = inspect.signature(module.forward).parameters
    # Some models of transformers take it among their further keywords.
    is_passed_on = hasattr(module, "generation_config") and "kwargs" in accepted
    has_flag = _USE_CACHE in arguments or _USE_CACHE in accepted or is_passed_on
    return {**arguments, **({_USE_CACHE: False} if has_flag else {})}


def own_logits(module: nn.Module, how: DecoderCall, ids: Tensor) -> Tensor:
    masks = {
        name: torch.ones_like(ids, dtype=getattr(torch, kind)) for name, kind in how.masks.items()
    }
    return call(module, how.arguments | masks | {how.ids: ids}, how.positional)[how.output]


def every_logit(module: nn.Module, how: DecoderCall, ids: Tensor) -> Tensor:  # [B, T, vocab]
    if not how.last_only:
        return own_logits(module, how, ids)
    with _KeepingEveryPosition(ids.shape):
        return own_logits(module, how, ids)


class _KeepingEveryPosition(TorchFunctionMode):
    """Has `hidden[:, -1]` and its like give all of `hidden`, to which the head then applies."""

    def __init__(self, size: Sequence[int]) -> None:
        super().__init__()
        self._size = size

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.__getitem__ and self._takes_last(*args):
            return args[0]
        return function(*args, **kwargs or {})

    def _takes_last(self, x: Tensor, index: Any) -> bool:
        if not (x.dim() == 3 and x.is_floating_point() and isinstance(index, tuple)):
            return False
        if not all(map(_same, x.shape, self._size)) or len(index) not in (2, 3):
            return False
        rows, tokens, *features = index
        if rows is Ellipsis and not features:  # then it is the features that are indexed
            return False
        if not all(part is Ellipsis or _is_slice(part) for part in (rows, *features)):
            return False
        lasts = -1, x.shape[1] - 1
        if isinstance(tokens, slice):
            return any(_is_slice(tokens, last) for last in lasts)
        tokens = tokens[0] if isinstance(tokens, list) and len(tokens) == 1 else tokens
        return any(_same(tokens, last) for last in lasts)


def _is_slice(part: Any, start: int | None = None) -> bool:
    if not isinstance(part, slice) or part.stop is not None or part.step is not None:
        return False
    return part.start is None if start is None else _same(part.start, start)


def _same(first: Any, second: Any) -> bool:
    """Comparing traced sizes in the usual way would tie the trace to the example's."""
    return isinstance(first, int | torch.SymInt) and statically_known_true(first == second)
