"""Calling a live module with inputs by name, and naming what it returns."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from engram_deploy.bundle.ports import HIDDEN, INPUT_IDS, LOGITS
from engram_deploy.errors import CheckpointError


def unwrapped(module: object) -> nn.Module:
    """The module inside `torch.compile`, DataParallel or AveragedModel."""
    if not isinstance(module, nn.Module):
        raise CheckpointError(f"The module must be an nn.Module, not {module!r:.60}.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel | AveragedModel):
        return unwrapped(module.module)
    if hasattr(module, "_orig_mod"):
        return unwrapped(module._orig_mod)
    return module


def named_example(module: nn.Module, example: Any) -> dict[str, Any]:
    """A mapping, a tuple of arguments or one tensor, as keywords with the token ids first."""
    if not isinstance(example, Mapping):
        values = example if isinstance(example, tuple) else (example,)
        names = _positional_names(module)
        if len(values) > len(names):
            raise CheckpointError("The module's forward does not name these inputs: give a dict.")
        example = dict(zip(names, values, strict=False))
    named = {n: torch.as_tensor(v) if hasattr(v, "__array__") else v for n, v in example.items()}
    for name in sorted(named, key=lambda name: name != INPUT_IDS):
        ids = named[name]
        is_ids = isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32)
        if is_ids and ids.dim() == 2 and ids.numel() and "mask" not in name:
            return {name: ids} | named
    raise CheckpointError("The example needs token ids: an integer tensor of shape [B, T].")


def backbone_name(module: nn.Module) -> str | None:
    """Of a transformers model with a head: the submodule that gives the last hidden state."""
    name = getattr(module, "base_model_prefix", None)
    return name if name in dict(module.named_children()) else None


def call(
    module: nn.Module, inputs: Mapping[str, Any], positional: int, hidden_from: str | None = None
) -> dict[str, Tensor]:
    """Every tensor that the module returns, by name, and the first that `hidden_from` returns.

    The first `positional` arguments go by position, as in the example: hooks can tell.
    """
    keywords, inner = dict(inputs), []
    leading = takewhile(keywords.__contains__, _positional_names(module)[:positional])
    arguments = [keywords.pop(name) for name in leading]
    with ExitStack() as hooks:
        if hidden_from is not None:
            backbone = module.get_submodule(hidden_from)
            hooks.callback(backbone.register_forward_hook(lambda *x: inner.append(x[-1])).remove)
        outputs = named_outputs(module(*arguments, **keywords))
    hidden = next(iter(named_outputs(inner[0]).values()), None) if len(inner) == 1 else None
    if hidden is not None and hidden.dim() == 3:
        outputs.setdefault(HIDDEN, hidden)
    return outputs


def named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {LOGITS: result}
    if isinstance(result, tuple | list) and not hasattr(result, "_fields"):
        result = {f"output.{i}" if i else LOGITS: part for i, part in enumerate(result)}
    return dict(_leaves("", result))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    parts: Mapping[Any, Any] = {}  # of None, a number or a cache object
    if isinstance(value, Mapping):
        parts = value
    elif dataclasses.is_dataclass(value):
        parts = vars(value)
    elif isinstance(value, tuple | list):
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    for key, part in parts.items():
        yield from _leaves(f"{name}.{key}" if name else str(key), part)


def _positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
