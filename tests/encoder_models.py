"""Encoders as they are published: a transformers folder, with or without code of its own."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

from engram_deploy.models.backbone import randomize
from tests.hooked_models import DIM, VOCABULARY

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"ACGT", "[X]", "[Y]"]
UNK, CLS, SEP, MASK = 1, 2, 3, 4
CONTEXT = 96
OWN_CODE = """
import os

import torch
from transformers import ModernBertForMaskedLM

from tests.hooked_models import hook_in_memories

os.environ["OWN_CODE_RAN"] = "1"


class WithEngram(ModernBertForMaskedLM):
    def __init__(self, config):
        super().__init__(config)
        hook_in_memories(self)
        self.decoder.register_buffer("gain", torch.linspace(0.5, 2, 11), persistent=False)
        self.decoder.register_forward_hook(lambda layer, _, logits: logits * layer.gain)
        self.post_init()

    def _init_weights(self, module):  # as transformers 4 had it
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_()
"""


def letter_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({t: i for i, t in enumerate(TOKENS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)]
    )
    names = {f"{token[1:-1].lower()}_token": token for token in TOKENS[:5]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def ids_of(letters):
    """As transformers gives them: `[1, T]`, with the start and end tokens."""
    own = [TOKENS.index(letter) if letter in "ACGT" else UNK for letter in letters.upper()]
    return torch.tensor([[CLS, *own, SEP]])


def edit_config(folder, **fields):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def save_masked(folder, model):
    """`model` is a `modern_bert`, which the folder's own code builds again. Both get a gain."""
    model.decoder.register_forward_hook(lambda *call: call[-1] * torch.linspace(0.5, 2, 11))
    model.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    Path(folder, "own.py").write_text(OWN_CODE)
    auto_map = {"AutoModelForMaskedLM": "own.WithEngram"}
    edit_config(folder, architectures=["WithEngram"], auto_map=auto_map)


def save_bert(folder, kind, **fields):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=DIM,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        **fields,
    )
    randomize(model := getattr(transformers, kind)(config))
    model.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return model.eval().requires_grad_(False)
