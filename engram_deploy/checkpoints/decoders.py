"""A live decoder that is to be traced: the user's own, or one that transformers loads."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engram_deploy.bundle import PathLike
from engram_deploy.bundle.ports import INPUT_IDS, LOGITS
from engram_deploy.checkpoints.decoder_calls import without_cache
from engram_deploy.checkpoints.encoders import built_tokenizer
from engram_deploy.checkpoints.huggingface import is_huggingface, spec_from_huggingface
from engram_deploy.checkpoints.live_calls import named_outputs, unwrapped
from engram_deploy.checkpoints.peft import locate_adapter, read_adapter, read_config
from engram_deploy.checkpoints.pretrained import CAUSAL, load_pretrained, own_tokenizer
from engram_deploy.checkpoints.sources import Source
from engram_deploy.checkpoints.text import Text, TextSource
from engram_deploy.errors import CheckpointError, UnsupportedModelError
from engram_deploy.models.engram import Engram
from engram_deploy.models.past import Past


@dataclass(frozen=True)
class LiveDecoder:
    module: nn.Module
    example: Any  # a call of it, as `export_module` takes one
    text_source: TextSource
    is_saved: bool = False  # it was read from a folder, with all its text settings
    _texts: dict[int, Text] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def name(self) -> str:
        return type(self.module.base if isinstance(self.module, Adapted) else self.module).__name__

    def text(self, vocab_size: int) -> Text:
        """It is kept, since export and verification both ask, and it may build a tokenizer."""
        if vocab_size not in self._texts:
            source = dataclasses.replace(self.text_source, vocab_size=vocab_size)
            self._texts[vocab_size] = source.text
        return self._texts[vocab_size]


class Adapted(nn.Module):
    """A base model, which is left unchanged, with Engram layers before some of its blocks."""

    def __init__(self, base: nn.Module, blocks: str, engrams: Mapping[int, Engram]) -> None:
        super().__init__()
        self.base, self._blocks, self.config = base, blocks, base.config
        self.engrams = nn.ModuleDict({str(block): layer for block, layer in engrams.items()})

    def forward(self, input_ids: Tensor) -> Tensor:
        with self.hooked(input_ids):
            keywords = without_cache(self.base, _mask_for(self.base, input_ids))
            return named_outputs(self.base(input_ids, **keywords))[LOGITS]

    @contextmanager
    def hooked(self, ids: Tensor, past: Past | None = None) -> Iterator[None]:
        """Within the block, the base model runs the Engram layers on these `ids`."""

        def add(layer: nn.Module, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return inputs[0] + layer(inputs[0], ids, past), *inputs[1:]

        with ExitStack() as hooks:
            for index, layer in self.engrams.items():
                block = self.base.get_submodule(f"{self._blocks}.{index}")
                hooks.callback(block.register_forward_pre_hook(partial(add, layer)).remove)
            yield


def live_decoder(
    module: nn.Module,
    example: Any,
    tokenizer: Any = None,
    alphabet: Mapping[str, int] | None = None,
) -> LiveDecoder:
    """A transformers model brings its own settings for generating."""
    module, built = unwrapped(module), built_tokenizer(tokenizer, alphabet)
    generation = getattr(module, "generation_config", None)
    settings = generation.to_dict() if generation and hasattr(generation, "to_dict") else None
    return LiveDecoder(
        module, example, TextSource({"alphabet": alphabet}, generation=settings, built=built)
    )


def reason_to_trace(
    source: Source, fields: Mapping[str, Any], max_length: int | None
) -> str | None:
    """For a transformers decoder whose graph is not written by hand: why it is not.

    `fields` are those of a folder's config. A live model has its own.
    """
    module: Any = unwrapped(source) if isinstance(source, nn.Module) else None
    if hasattr(module, "generation_config"):
        fields = module.config.to_dict()
    try:
        # transformers knows nothing of an `engram` field, and would leave those layers out.
        if is_huggingface(fields) and not fields.get("engram"):
            spec_from_huggingface(fields, max_length)
    except UnsupportedModelError as error:
        return error.feature
    return None


def read_decoder(
    source: Source,
    *,
    revision: str | None = None,
    adapter: PathLike | None = None,
    trained_base: bool = False,
    trust_remote_code: bool = False,
) -> LiveDecoder:
    adapter_path = locate_adapter(adapter, trained_base)
    ids = torch.zeros(1, 2, dtype=torch.long)
    if isinstance(source, nn.Module):
        decoder = live_decoder(source, ids)
    else:
        module, folder, config = load_pretrained(source, revision, trust_remote_code, CAUSAL)
        text = TextSource(
            {**config, "name_or_path": source}, folder=folder, built=own_tokenizer(folder)
        )
        decoder = LiveDecoder(
            module, {INPUT_IDS: ids} | _mask_for(module, ids), text, is_saved=True
        )
    if adapter_path is None:
        return decoder
    base: Any = decoder.module
    if not hasattr(base, "get_input_embeddings"):
        raise CheckpointError("An adapter's base must be a model of transformers.")
    config = base.config.get_text_config()
    blocks = _blocks(base, read_config(adapter_path).layer_container_path)
    found = read_adapter(
        adapter_path,
        dataclasses.replace(
            decoder.text_source, vocab_size=base.get_input_embeddings().num_embeddings
        ),
        config.hidden_size,
        len(base.get_submodule(blocks)),
    )
    engrams = {
        layer: Engram.from_tensors(found.spec, layer, config.hidden_size, found.tensors)
        for layer in found.spec.layers
    }
    return LiveDecoder(Adapted(base, blocks, engrams), ids, found.text_source, decoder.is_saved)


def _mask_for(module: nn.Module, ids: Tensor) -> dict[str, Tensor]:
    """Without one, some models take a pad id for padding, and others warn that it may be."""
    has_mask = "attention_mask" in inspect.signature(module.forward).parameters
    return {"attention_mask": torch.ones_like(ids)} if has_mask else {}


def _blocks(base: nn.Module, path: str | None) -> str:
    """The list of blocks. Where the adapter names none, engram-peft takes the longest list."""
    lists = {
        name: len(part) for name, part in base.named_modules() if isinstance(part, nn.ModuleList)
    }
    if path is None and lists:
        return max(lists, key=lambda name: (lists[name], -len(name)))
    # An adapter may have been trained on the backbone alone, or on the model with its head.
    for name in str(path), f"{getattr(base, 'base_model_prefix', '')}.{path}":
        if name in lists:
            return name
    raise CheckpointError(
        f"The adapter is for another base model: its layer_container_path is {path!r:.80}, and "
        f"{type(base).__name__} has no such list of blocks."
    )
