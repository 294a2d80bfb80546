"""Finding the Engram layers inside a live module, and reading each one's own constants."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engram_deploy.checkpoints.checkpoint import largest_magnitude
from engram_deploy.errors import CheckpointError
from engram_deploy.models.engram import Engram
from engram_deploy.models.spec import EngramSpec, HashSpec, table_name

# Every project has its own copy of upstream's file, so a layer is known by what it holds.
_UPSTREAM_PARTS = ("hasher", "embedding", "key_proj", "value_proj", "norm_q", "norm_k")


@dataclass(frozen=True)
class LiveLayer:
    name: str  # its path in the user's module
    module: nn.Module
    spec: EngramSpec  # of this layer alone, numbered by its place among those found
    dim: int
    tensors: dict[str, Tensor]  # under the reference model's names

    @property
    def table(self) -> Tensor:
        return self.tensors[table_name(*self.spec.layers)]

    @property
    def matrices(self) -> dict[str, str]:
        """Its dense layers' weights: their names in the user's module, by those in `tensors`."""
        dense = (n for n, t in self.tensors.items() if t.dim() == 2 and t is not self.table)
        return {name: f"{self.name}.{name.split('.', 2)[2]}" for name in dense}


def find_layers(module: nn.Module) -> list[LiveLayer]:
    found = [
        (name or type(child).__name__, child)
        for name, child in module.named_modules()
        if isinstance(child, Engram) or all(hasattr(child, part) for part in _UPSTREAM_PARTS)
    ]
    return [_read(name, layer, index) for index, (name, layer) in enumerate(found)]


def _read(name: str, layer: Any, index: int) -> LiveLayer:
    try:
        if isinstance(layer, Engram):
            spec = layer.spec.model_copy(update={"layers": {index: layer.spec.layers[layer.layer]}})
        else:
            spec = _upstream_spec(layer, index)
        dim = layer.value_proj.out_features
        names = _parameter_names(spec, index, dim)
        weights = {n: layer.get_submodule(n.removesuffix(".weight")).weight for n in names}
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{name} looks like an Engram layer, but differs from upstream's: {error}"
        ) from error
    for label, weight in weights.items():
        largest_magnitude(f"{name}.{label}", weight.detach())
    tensors = {f"engrams.{index}.{label}": weight.detach() for label, weight in weights.items()}
    return LiveLayer(name, layer, spec, dim, tensors)


def _parameter_names(spec: EngramSpec, index: int, dim: int) -> list[str]:
    with torch.device("meta"):
        return [name for name, _ in Engram(spec, index, dim).named_parameters()]


def _upstream_spec(layer: Any, index: int) -> EngramSpec:
    # On a copy: the hasher builds its multipliers on first use, and keeps them.
    hasher = copy.deepcopy(layer.hasher)
    multipliers, primes = hasher._to(layer.value_proj.weight.device)
    heads = [head for pattern in multipliers for head in pattern.tolist()]  # newest token first
    span = max(map(len, heads))
    constants = HashSpec(
        multipliers=tuple((0,) * (span - len(head)) + tuple(reversed(head)) for head in heads),
        primes=tuple(prime for pattern in primes for prime in pattern.tolist()),
    )
    if layer.embedding.offsets.tolist() != list(constants.offsets):
        raise ValueError("its table's offsets do not follow from its hasher's primes")
    conv, mlp = getattr(layer, "conv", None), getattr(layer, "fusion_mlp", None)
    return EngramSpec(
        layers={index: constants},
        pad_id=hasher.cfg.pad_id,
        d_mem=layer.embedding.emb.embedding_dim,
        norm_eps=layer.norm_q.eps or EngramSpec.model_fields["norm_eps"].default,
        gate_temp=getattr(layer.cfg, "gate_temp", 1.0),
        fusion="conv" if conv is not None else "mlp" if mlp is not None else "none",
        kernel_size=layer.cfg.kernel_size if conv is None else conv.kernel_size[0],
        dilation=getattr(layer, "dilation", span) if conv is None else conv.dilation[0],
        centred=conv is not None and not getattr(layer.cfg, "conv_causal", True),
    )
