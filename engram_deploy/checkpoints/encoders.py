"""A live encoder, with what a bundle keeps beside its graph: the tokenizer and the labels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from torch import nn

from engram_deploy.bundle import user_path
from engram_deploy.bundle.manifest import TOKENIZER_FILE, Head
from engram_deploy.checkpoints.configs import validate
from engram_deploy.checkpoints.live_calls import unwrapped
from engram_deploy.checkpoints.text import Text
from engram_deploy.checkpoints.tokenizer import (
    BuiltTokenizer,
    build_tokenizer,
    from_transformers,
    has_vocabulary,
    plain_tokenizer,
    tokenizer_files,
)
from engram_deploy.errors import CheckpointError
from engram_deploy.models.spec import TextSpec

_CLASSIFIERS = "ForSequenceClassification", "ForTokenClassification"
_PROBLEMS = {"regression": "regression", "multi_label_classification": "multi_label"}


@dataclass(frozen=True)
class LiveEncoder:
    module: nn.Module
    example: Any  # a call of it, as `export_module` takes one
    text: Text
    head: Head
    is_masked: bool = False  # the user said so, and did not just give a tokenizer with a mask
    is_saved: bool = False  # it was read from a folder, whose labels no keyword can replace


def live_encoder(
    module: nn.Module,
    example: Any,
    tokenizer: Any = None,
    alphabet: Mapping[str, int] | None = None,
    mask_id: int | None = None,
    labels: Sequence[str] | None = None,
) -> LiveEncoder:
    """A transformers classifier brings its own labels, and a tokenizer its mask id."""
    module, built = unwrapped(module), built_tokenizer(tokenizer, alphabet)
    fields = _classifier_fields(module) | ({} if labels is None else {"labels": labels})
    fields["mask_id"] = built.mask_id if built and mask_id is None else mask_id
    if getattr(module, "can_generate", bool)() and mask_id is None:  # it predicts the next token
        del fields["mask_id"]
    text = Text(
        validate(TextSpec, {"alphabet": alphabet}, "alphabet"), built.content if built else None
    )
    head = validate(Head, fields, "mask_id or labels")
    if len(set(head.labels)) < len(head.labels):
        raise CheckpointError("Two of the labels have the same name.")
    return LiveEncoder(module, example, text, head, mask_id is not None)


def built_tokenizer(tokenizer: Any, alphabet: object) -> BuiltTokenizer | None:
    if tokenizer is not None and alphabet is not None:
        raise CheckpointError("Give a tokenizer or an alphabet, and not both.")
    if tokenizer is None or isinstance(tokenizer, BuiltTokenizer):
        return tokenizer
    if isinstance(tokenizer, tokenizers.Tokenizer):
        return plain_tokenizer(tokenizer.to_str().encode())
    if isinstance(tokenizer, str | os.PathLike):
        path = user_path(tokenizer)
        files = {TOKENIZER_FILE: path} if path.is_file() else tokenizer_files(path)
        if not has_vocabulary(files):
            raise CheckpointError(f"There is no tokenizer at {path}.")
        return build_tokenizer(files, {})
    if hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "mask_token_id"):
        return from_transformers(tokenizer, "memory")
    raise CheckpointError(
        f"The tokenizer is a {type(tokenizer).__name__}. Give one of transformers or tokenizers, "
        "or the folder or tokenizer.json that it was saved to."
    )


def _classifier_fields(module: nn.Module) -> dict[str, Any]:
    config: Any = getattr(module, "config", None)
    is_classifier = any(kind.__name__.endswith(_CLASSIFIERS) for kind in type(module).__mro__)
    if not (is_classifier and getattr(config, "id2label", None)):
        return {}
    labels = [str(label) for _, label in sorted(config.id2label.items())]
    # With one output, transformers trains a regression unless it is told otherwise.
    problem = getattr(config, "problem_type", None) or ("regression" if len(labels) == 1 else "")
    return {"labels": labels, "problem": _PROBLEMS.get(problem, "single_label")}
