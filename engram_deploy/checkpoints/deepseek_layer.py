"""DeepSeek's reference layer, `Engram` in engram_demo_v1.py, as it is found in a live module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import nn

from engram_deploy.models.spec import EngramSpec, HashSpec

_PARTS = ("hash_mapping", "multi_head_embedding", "short_conv", "value_proj", "key_projs")
# Our submodules' counterparts. A `{}` stands for each stream in turn.
_PATHS = {
    "embedding.emb": "multi_head_embedding.embedding",
    "value_proj": "value_proj",
    "key_proj": "key_projs.{}",
    "norm_k": "norm1.{}",
    "norm_q": "norm2.{}",
    "norm_conv": "short_conv.norms.{}",
    "conv": "short_conv.conv",
}


def is_layer(module: nn.Module) -> bool:
    return all(hasattr(module, part) for part in _PARTS)


def paths(layer: Any, ours: str) -> list[str]:
    path = _PATHS[ours]
    return [path.format(stream) for stream in range(len(layer.key_projs) if "{}" in path else 1)]


def read_spec(layer: Any, index: int) -> EngramSpec:
    mapping, conv = layer.hash_mapping, layer.short_conv.conv
    newest_first = [int(number) for number in mapping.layer_multipliers[layer.layer_id]]
    multipliers: list[tuple[int, ...]] = []
    primes: list[int] = []
    for order, sizes in enumerate(mapping.vocab_size_across_layers[layer.layer_id], 2):
        used = newest_first[:order] + [0] * (len(newest_first) - order)
        multipliers += [tuple(reversed(used))] * len(sizes)
        primes += map(int, sizes)
    # The layer keeps its pad id as mapped, and a spec keeps an id that maps to it.
    id_map = [int(number) for number in mapping.compressed_tokenizer.lookup_table]
    if mapping.pad_id not in id_map:
        raise ValueError(f"no token is mapped to its pad_id ({mapping.pad_id})")
    default_eps = EngramSpec.model_fields["norm_eps"].default
    return EngramSpec(
        layers={index: HashSpec(multipliers=tuple(multipliers), primes=tuple(primes))},
        pad_id=id_map.index(mapping.pad_id),
        id_map=tuple(id_map),
        d_mem=layer.multi_head_embedding.embedding.embedding_dim,
        branches=len(layer.key_projs),
        streams=True,
        biases=layer.value_proj.bias is not None,
        norm_eps=layer.norm1[0].eps or default_eps,
        fusion="normed_conv",
        fusion_norm_eps=layer.short_conv.norms[0].eps or default_eps,
        kernel_size=conv.kernel_size[0],
        dilation=conv.dilation[0],
    )


@contextmanager
def mapping_every_id(module: nn.Module, vocab_size: int) -> Iterator[None]:
    """Within the block, ids that the tokenizer lacks are hashed as padding.

    A model's vocabulary is often rounded up. The layer fails on those ids, which a decoder can
    nevertheless sample.
    """
    layers: list[Any] = list(filter(is_layer, module.modules()))
    with ExitStack() as undo:
        for mapping in (layer.hash_mapping for layer in layers):
            tokenizer: Any = getattr(mapping, "compressed_tokenizer", None)
            table = getattr(tokenizer, "lookup_table", None)
            if isinstance(table, np.ndarray) and (missing := vocab_size - len(table)) > 0:
                undo.callback(setattr, tokenizer, "lookup_table", table)
                tokenizer.lookup_table = np.append(table, [mapping.pad_id] * missing)
        yield
