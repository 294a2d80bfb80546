"""Adding an engram-peft adapter to its base model."""

import dataclasses
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engram_deploy.bundle import PathLike
from engram_deploy.bundle.tokenizer import parse_tokenizer
from engram_deploy.checkpoints.checkpoint import Accept, Checkpoint, match_tensors
from engram_deploy.checkpoints.configs import read_json, refuse_unsupported, validate
from engram_deploy.checkpoints.hub import locate
from engram_deploy.checkpoints.text import TextSource
from engram_deploy.checkpoints.weight_files import read_weights
from engram_deploy.errors import CheckpointError, listing
from engram_deploy.models.peft_recipe import PeftConfig
from engram_deploy.models.spec import EngramSpec
from engram_deploy.progress import note

_WEIGHT_FILES = ("engram_adapters.safetensors", "engram_weights.pt")
_SUPPORTED = {
    "engine": ("deepseek",),
    "table_spec": ("ENG_DEEPSEEK_V1",),
    "table_source": ("memory",),
}


@dataclass(frozen=True)
class Adapter:
    spec: EngramSpec
    tensors: dict[str, Tensor]  # under the reference model's names
    largest: dict[str, float]  # as in `Checkpoint`
    labels: dict[str, str]
    text_source: TextSource
    mappings: tuple[mmap.mmap, ...]


def locate_adapter(adapter: PathLike | None, trained_base: bool) -> Path | None:
    """Refuses what its config alone shows to be unusable, before the base model is read."""
    if adapter is None:
        if trained_base:
            raise CheckpointError("--trained-base is for an --adapter.")
        return None

    def check(folder: Path) -> None:
        mode = read_config(folder).train_mode
        if mode not in (None, "engram_only") and not trained_base:
            raise CheckpointError(
                f"The adapter's train_mode is {mode!r:.40}, so training changed the base model, "
                "and the adapter holds none of its weights. Give the base model that was saved "
                "after training as the source, and confirm that with --trained-base."
            )

    path = locate(adapter, check=check, weights=_WEIGHT_FILES)
    check(path)
    return path


def with_adapter(base: Checkpoint, path: Path, accept: Accept) -> Checkpoint:
    if base.spec.engram:
        raise CheckpointError("The base model has Engram layers of its own, and takes no adapter.")
    refuse_unsupported(
        read_config(path).model_dump(), {"layer_container_path": ("model.layers", "layers")}
    )
    found = read_adapter(path, base.text_source, base.spec.dim, base.spec.n_layers, accept)
    return dataclasses.replace(
        base,
        spec=base.spec.model_copy(update={"engram": found.spec}),
        tensors=base.tensors | found.tensors,
        largest=base.largest | found.largest,
        labels=base.labels | found.labels,
        text_source=found.text_source,
        module=None,  # a live base model alone is no longer the truth
        base=base,
        mappings=(*base.mappings, *found.mappings),
    )


def read_adapter(
    path: Path, base_text: TextSource, dim: int, blocks: int, accept: Accept = lambda engram: None
) -> Adapter:
    """For a base model with that many `blocks`, of width `dim`."""
    folder = path if path.is_dir() else path.parent
    config = read_config(folder)
    if config.hidden_size not in (None, dim) or min(config.target_layers) >= blocks:
        raise _other_base(config, dim, blocks)
    text_source = dataclasses.replace(base_text, adapter=folder)
    content = text_source.text.tokenizer
    tokenizer = parse_tokenizer(content) if content else None
    engram = config.spec(tokenizer, base_text.vocab_size)
    accept(engram)

    candidates = [folder / name for name in _WEIGHT_FILES] if path.is_dir() else [path]
    if not (found := [file for file in candidates if file.is_file()]):
        raise CheckpointError(f"{folder} holds no {_WEIGHT_FILES[0]}.")
    stored = read_weights(found[0])
    # The library builds each target layer, and skips those past the last block, as its defaults
    # are for GPT-2. One whose conv is still zero has never been run.
    for layer in engram.layers.keys() - range(blocks):
        conv = stored.tensors.get(f"{layer}.short_conv.conv.weight")
        if conv is None or conv.any():
            raise _other_base(config, dim, blocks)
        note(
            f"The adapter's layer {layer} is past the last block and untrained, so it is left out."
        )
    parts = list(_parts(engram, dim))
    largest = match_tensors(
        stored.tensors,
        {label: shape for _, labels, shape in parts for label in labels},
        {f"{i}.multi_head_embedding.offsets": c.offsets for i, c in engram.layers.items()},
        "ngram_sizes, n_head_per_ngram, engram_vocab_size_per_ngram and target_layers",
    )
    used = {layer: constants for layer, constants in engram.layers.items() if layer < blocks}
    engram, tensors = engram.model_copy(update={"layers": used}), {}
    parts = list(_parts(engram, dim))
    for name, labels, _ in parts:
        pieces = [stored.tensors[label] for label in labels]
        tensors[name] = torch.cat(pieces) if len(pieces) > 1 else pieces[0]  # tables stay mapped
    names = {name: labels[0] for name, labels, _ in parts}
    return Adapter(engram, tensors, largest, names, text_source, tuple(stored.mappings))


def read_config(path: Path) -> PeftConfig:
    """Of an adapter's folder, or of the folder that its weights file is in."""
    folder = path.parent if path.is_file() else path
    fields: Mapping[str, Any] = {}
    lora = [path.name for path in sorted(folder.glob("adapter_*"))]
    if not lora:
        fields = read_json(folder / "config.json")
    if lora or fields.get("wrap_peft"):
        raise CheckpointError(
            f"The adapter comes with LoRA weights ({listing(lora) or 'wrap_peft'}), which are not "
            "supported. Merge them into the base model, then give a copy of the adapter without "
            "their files and with wrap_peft false."
        )
    if "ngram_sizes" not in fields:
        raise CheckpointError(f"{folder / 'config.json'} is not an engram-peft config.")
    refuse_unsupported(fields, _SUPPORTED)
    return validate(PeftConfig, fields, "adapter config")


def _other_base(config: PeftConfig, dim: int, blocks: int) -> CheckpointError:
    return CheckpointError(
        f"The adapter is for another base model: it has hidden_size {config.hidden_size} and "
        f"target_layers {list(config.target_layers)}, and the base has {blocks} blocks of "
        f"width {dim}."
    )


def _parts(spec: EngramSpec, dim: int) -> Iterator[tuple[str, list[str], tuple[int, ...]]]:
    """Each of our tensors, the library's tensors that it stacks, and the shape of each of those."""
    memory = spec.heads * spec.d_mem
    for layer, constants in spec.layers.items():
        for ours, theirs, shape in [
            ("embedding.emb", "multi_head_embedding.embedding", (constants.rows, spec.d_mem)),
            ("value_proj", "gating.w_v", (dim, memory)),
            ("key_proj", "gating.w_k.{}", (dim, memory)),
            ("norm_q", "gating.norm_h.{}", (dim,)),
            ("norm_k", "gating.norm_k.{}", (dim,)),
            ("norm_conv", "short_conv.norms.{}", (dim,)),
            ("conv", "short_conv.conv", (spec.branches * dim, 1, spec.kernel_size)),
        ]:
            branches = range(spec.branches if "{}" in theirs else 1)
            labels = [f"{layer}.{theirs.format(branch)}.weight" for branch in branches]
            yield f"engrams.{layer}.{ours}.weight", labels, shape
