"""The benchmarks' encoder: ModernBERT for DNA, 9 layers of 512, with two default Engram layers."""

from functools import partial
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from torch import Tensor, nn

from engram_deploy.models.backbone import randomize
from engram_deploy.models.engram import Engram
from engram_deploy.models.upstream_recipe import UpstreamConfig

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"ACGT"]
CLS, SEP, MASK, FIRST_BASE = 2, 3, 4, 5


def _modernbert(head: str, layers: int, width: int) -> Any:
    import transformers  # here, so that a script that is timed without it does not pay for it

    fields: dict[str, Any] = {f"{n}_token_id": 0 for n in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(
        vocab_size=len(TOKENS),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        **fields,
    )
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def classifier() -> Any:
    """A small one with no Engram, which transformers can save and load."""
    randomize(model := _modernbert("SequenceClassification", 3, 256))
    return model.eval().requires_grad_(False)


def encoder(layers: int = 9, width: int = 512, **engram: Any) -> Any:
    model, seen, spec = _modernbert("MaskedLM", layers, width), {}, UpstreamConfig(**engram).spec()
    assert spec is not None
    model.engrams = nn.ModuleList(Engram(spec, layer, width) for layer in spec.layers)

    def keep_ids(module: nn.Module, arguments: Any, keywords: dict[str, Tensor]) -> None:
        seen["ids"] = keywords["input_ids"]

    def add_memory(engram: nn.Module, block: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0] + engram(inputs[0], seen["ids"])

    model.register_forward_pre_hook(keep_ids, with_kwargs=True)
    for layer, memory in zip(spec.layers, model.engrams, strict=True):
        model.model.layers[layer].register_forward_pre_hook(partial(add_memory, memory))
    randomize(model)
    return model.eval().requires_grad_(False)


def tokenizer() -> Tokenizer:
    letters = Tokenizer(models.WordLevel({t: i for i, t in enumerate(TOKENS)}, "[UNK]"))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    letters.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)]
    )
    return letters


def example() -> dict[str, Tensor]:
    ids = torch.full((2, 19), FIRST_BASE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
