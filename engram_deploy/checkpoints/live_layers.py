"""Finding the Engram layers inside a live module, and reading each one's own constants."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engram_deploy.checkpoints import deepseek_layer
from engram_deploy.checkpoints.checkpoint import largest_magnitude
from engram_deploy.errors import CheckpointError
from engram_deploy.models.engram import Engram
from engram_deploy.models.spec import EngramSpec, HashSpec, table_name
from engram_deploy.models.unfilled import unfilled

# Every project has its own copy of upstream's file, so a layer is known by what it holds.
_UPSTREAM_PARTS = ("hasher", "embedding", "key_proj", "value_proj", "norm_q", "norm_k")
_TABLE = "embedding.emb"


@dataclass(frozen=True)
class LiveLayer:
    name: str  # its path in the user's module
    module: nn.Module
    spec: EngramSpec  # of this layer alone, numbered by its place among those found
    dim: int
    tensors: dict[str, Tensor]  # under the reference model's names
    sources: dict[str, list[str]]  # the parameters of the user's module that each of those stacks

    @property
    def table(self) -> Tensor:
        return self.tensors[table_name(*self.spec.layers)]

    @property
    def matrices(self) -> dict[str, list[str]]:
        """The `sources` of its dense layers' weights."""
        dense = (n for n, t in self.tensors.items() if t.dim() == 2 and t is not self.table)
        return {name: self.sources[name] for name in dense}

    def reference(self) -> Engram:
        """Our own layer, which shares these tensors."""
        (index,) = self.spec.layers
        return Engram.from_tensors(self.spec, index, self.dim, self.tensors)


def layer_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [
        (name or type(child).__name__, child)
        for name, child in module.named_modules()
        if isinstance(child, Engram)
        or all(hasattr(child, part) for part in _UPSTREAM_PARTS)
        or deepseek_layer.is_layer(child)
    ]


def find_layers(module: nn.Module) -> list[LiveLayer]:
    return [read_layer(*found, index) for index, found in enumerate(layer_modules(module))]


def table_of(layer: nn.Module) -> nn.Module | None:
    return dict(layer.named_modules()).get(_paths(layer, _TABLE)[0])


def _paths(layer: nn.Module, ours: str) -> list[str]:
    """Where the layer keeps what our submodule `ours` stacks."""
    return deepseek_layer.paths(layer, ours) if deepseek_layer.is_layer(layer) else [ours]


def read_layer(name: str, layer: Any, index: int) -> LiveLayer:
    tensors, sources = {}, {}
    try:
        spec, dim = _spec(layer, index), layer.value_proj.out_features
        for label, shape in _parameter_shapes(spec, index, dim).items():
            part, _, kind = label.rpartition(".")
            paths, ours = _paths(layer, part), f"engrams.{index}.{label}"
            pieces = [getattr(layer.get_submodule(path), kind).detach() for path in paths]
            tensors[ours] = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            sources[ours] = [f"{name}.{path}.{kind}" for path in paths]
            if tensors[ours].shape != shape:
                raise ValueError(f"{paths[0]}.{kind} has the shape {list(pieces[0].shape)}")
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        origin = "DeepSeek's" if deepseek_layer.is_layer(layer) else "upstream's"
        raise CheckpointError(
            f"{name} looks like an Engram layer, but differs from {origin}: {error}"
        ) from error
    for ours, tensor in tensors.items():
        largest_magnitude(sources[ours][0], tensor)
    return LiveLayer(name, layer, spec, dim, tensors, sources)


def _parameter_shapes(spec: EngramSpec, index: int, dim: int) -> dict[str, torch.Size]:
    with unfilled():
        return {name: weight.shape for name, weight in Engram(spec, index, dim).named_parameters()}


def _spec(layer: Any, index: int) -> EngramSpec:
    if isinstance(layer, Engram):
        return layer.spec.model_copy(update={"layers": {index: layer.spec.layers[layer.layer]}})
    read = deepseek_layer.read_spec if deepseek_layer.is_layer(layer) else _upstream_spec
    return read(layer, index)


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
