"""Running the user's own module, whatever its type and device, and leaving it as it was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engram_deploy.checkpoints.preservation import preserve_state
from engram_deploy.errors import reporting_memory
from engram_deploy.models.backbone import rope_angles, rope_frequencies
from engram_deploy.models.spec import ModelSpec

_NARROW = (torch.float16, torch.bfloat16)


def storage_of(module: nn.Module) -> tuple[torch.dtype, torch.device]:
    """The type and device of a parameter that is not fp32 on the CPU, if there is one."""
    kinds = [(p.dtype, p.device) for p in module.parameters() if p.is_floating_point()]
    plain = torch.float32, torch.device("cpu")
    return next((kind for kind in kinds if kind != plain), plain)


@contextmanager
def in_fp32(
    module: nn.Module,
    spec: ModelSpec | None = None,
    widen: bool = True,
    replaced: Mapping[str, Tensor] | None = None,
) -> Iterator[None]:
    """Within the block, `module` has fp32 copies of its tensors on the CPU, unless not to `widen`.

    Weights widen exactly. Rotary tables that `.half()` has rounded would not, so where one is the
    rounding of the table that `spec` describes, that table takes its place. `replaced` gives
    other values for some parameters, by name.
    """
    with preserve_state(module), reporting_memory():
        # By identity, so that tied weights stay one.
        copies: dict[int, Tensor] = {
            id(module.get_parameter(name)): nn.Parameter(values, False)
            for name, values in (replaced or {}).items()
        }
        for child in module.modules():
            holders: Sequence[dict[str, Any]] = child._parameters, child._buffers, vars(child)
            for holder in holders:
                for name, tensor in list(holder.items()):
                    if isinstance(tensor, Tensor):
                        if id(tensor) not in copies:
                            copies[id(tensor)] = _copy(tensor, spec, widen)
                        holder[name] = copies[id(tensor)]
        yield


def widened(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _copy(tensor: Tensor, spec: ModelSpec | None, widen: bool) -> Tensor:
    is_weight = isinstance(tensor, nn.Parameter)
    if spec and tensor.dtype in _NARROW and not is_weight and (widen or tensor.dim() == 1):
        # One step of the type's grid, since angles may have been worked out in another order.
        step, values = torch.finfo(tensor.dtype).eps, tensor.float().cpu()
        for table in _rotary_tables(spec, tensor):
            if torch.allclose(values.view_as(table), table, rtol=step, atol=2e-7):
                return table.view_as(tensor).to("cpu" if widen else tensor.device)
    if not widen:
        return tensor
    result = widened(tensor)
    return nn.Parameter(result, False) if is_weight and result is not tensor else result


def _rotary_tables(spec: ModelSpec, like: Tensor) -> list[Tensor]:
    """The usual layouts that have as many values as `like`."""
    half, width = spec.head_dim // 2, like.shape[-1] if like.dim() else 0
    if width not in (half, 2 * half) or not like.is_contiguous():
        return []
    angles = rope_angles(spec, like.numel() // width).repeat(1, width // half)
    tables = [rope_frequencies(spec), angles, angles.cos(), angles.sin()]
    return [table for table in tables if table.numel() == like.numel()]
