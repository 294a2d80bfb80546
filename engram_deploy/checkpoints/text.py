"""A source's alphabet or tokenizer, its chat template, and its settings for generating."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from engram_deploy.bundle.tokenizer import parse_tokenizer
from engram_deploy.checkpoints.configs import read_json, validate
from engram_deploy.checkpoints.tokenizer import (
    BuiltTokenizer,
    TokenizerFiles,
    build_tokenizer,
    has_vocabulary,
    tokenizer_files,
)
from engram_deploy.errors import CheckpointError, listing
from engram_deploy.models.spec import TextSpec

# Settings that change what transformers writes even greedily, each with its neutral value.
_NOT_APPLIED = {
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "guidance_scale": 1,
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias")),
    **dict.fromkeys(("stop_strings", "exponential_decay_length_penalty", "watermarking_config")),
}


@dataclass(frozen=True)
class Text:
    spec: TextSpec = field(default_factory=TextSpec)
    tokenizer: bytes | None = None


@dataclass(frozen=True)
class TextSource:
    """Where a model's text settings come from. Reading them may import transformers."""

    config: Mapping[str, Any] = field(default_factory=dict)
    vocab_size: int = 0
    folder: Path | None = None
    generation: Mapping[str, Any] | None = None  # a live module's, in place of the file
    adapter: Path | None = None
    built: BuiltTokenizer | None = None  # a live module's, or one with code of its own

    @cached_property
    def text(self) -> Text:
        files = tokenizer_files(self.folder) if self.folder else {}
        own = tokenizer_files(self.adapter) if self.adapter else {}
        generation = _generation(self.adapter) or self.generation or _generation(self.folder)
        fields = _generation_fields(generation or self.config, self.config)
        fields["alphabet"] = alphabet = self.config.get("alphabet")
        # An adapter's vocabulary brings its own side files. Its side files alone amend the base's.
        used = own if has_vocabulary(own) else {**files, **own}
        tokenizer = None
        if self.built and not has_vocabulary(own):
            tokenizer, fields["chat"] = self.built.content, self.built.chat
            if not fields["stop_ids"] and self.built.eos_id is not None:
                fields["stop_ids"] = [self.built.eos_id]
        elif has_vocabulary(used) and (not alphabet or self.adapter):
            built = build_tokenizer(used, self.config)
            tokenizer, fields["chat"] = built.content, built.chat
            if own and built.chat is None:
                fields["chat"] = self._base_chat(files, tokenizer)
            if (
                own
                and not _generation(self.adapter)
                and built.eos_id not in (None, *fields["stop_ids"])
            ):
                fields["stop_ids"] = [built.eos_id]
        return Text(_checked(validate(TextSpec, fields), self.vocab_size), tokenizer)

    def _base_chat(self, files: TokenizerFiles, tokenizer: bytes) -> Any:
        """The base's template holds for an adapter's tokenizer only if that has the same ids."""
        if not has_vocabulary(files):
            return None
        base = build_tokenizer(files, self.config)
        same = parse_tokenizer(base.content).get_vocab() == parse_tokenizer(tokenizer).get_vocab()
        return base.chat if same else None


def _generation(folder: Path | None) -> dict[str, Any] | None:
    path = folder and folder / "generation_config.json"
    return read_json(path) if path and path.is_file() else None


def _generation_fields(settings: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    def ids(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]

    ends = settings.get("eos_token_id")
    stop_ids = ids(config.get("eos_token_id") if ends is None else ends)
    words = [ids(word) for word in ids(settings.get("bad_words_ids"))]
    banned = [word[0] for word in words if len(word) == 1 and word[0] not in stop_ids]
    others = [name for name, off in _NOT_APPLIED.items() if settings.get(name) not in (None, off)]
    others += ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in words)
    if others and "dim" not in settings:  # in a native config, these names are the trainer's own
        warnings.warn(
            f"The source's settings for generating have {listing(others)}, which a bundle does "
            "not keep. For their effect, give `generate` its options or a logits_processor.",
            stacklevel=2,
        )
    return {
        "stop_ids": stop_ids,
        "repetition_penalty": settings.get("repetition_penalty") or 1,
        "banned_ids": ids(settings.get("suppress_tokens")) + banned,
        "banned_first_ids": ids(settings.get("begin_suppress_tokens")),
    }


def _checked(text: TextSpec, vocab_size: int) -> TextSpec:
    for letter, token in (text.alphabet or {}).items():
        if len(letter) != 1 or token >= vocab_size:
            raise CheckpointError(
                f"Invalid config: the alphabet maps {letter!r} to {token}. It must map single "
                f"characters to ids below vocab_size ({vocab_size})."
            )
    # transformers' default ids can lie outside a small vocabulary, where they never occur.
    lists = "stop_ids", "banned_ids", "banned_first_ids"
    return text.model_copy(
        update={name: tuple(i for i in getattr(text, name) if i < vocab_size) for name in lists}
    )
