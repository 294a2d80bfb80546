"""engram-peft's config, and its recipes for what it never saves: id map, multipliers, primes."""

from collections.abc import Iterator
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator
from tokenizers import Regex, Tokenizer, normalizers

from engram_deploy.errors import CheckpointError
from engram_deploy.models.spec import MAX_LAYERS, MAX_VOCABULARY, EngramSpec, HashSpec, Int64, Width
from engram_deploy.models.upstream_recipe import (
    MAX_HEADS,
    MAX_KERNEL,
    Span,
    TableSize,
    primes_from,
)


class PeftConfig(BaseModel):
    """The library saves every field. One that no tensor could contradict has no default here."""

    engram_vocab_size_per_ngram: tuple[TableSize, ...]
    ngram_sizes: tuple[Span, ...]
    n_head_per_ngram: Width
    embedding_dim: Width
    enable_tokenizer_compression: bool
    target_layers: tuple[Annotated[int, Field(ge=0, lt=MAX_LAYERS)], ...] = Field(min_length=1)
    hc_mult: int = Field(gt=0, le=64)
    conv_kernel_size: int = Field(gt=0, le=MAX_KERNEL)
    conv_dilation: Annotated[int, Field(gt=0, le=4096)] | None
    compressed_vocab_size: Annotated[PositiveInt, Field(le=MAX_VOCABULARY)]
    pad_id: Int64
    seed: NonNegativeInt
    hidden_size: Width | None = None
    tokenizer_name_or_path: str | None = None
    train_mode: str | None = None
    layer_container_path: str | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if len(self.engram_vocab_size_per_ngram) < len(self.ngram_sizes):
            raise ValueError("engram_vocab_size_per_ngram needs an entry for each of ngram_sizes")
        if not 0 < self.heads <= MAX_HEADS or self.embedding_dim % self.heads:
            raise ValueError(
                f"ngram_sizes and n_head_per_ngram give {self.heads} heads; a layer needs 1 to "
                f"{MAX_HEADS}, which share embedding_dim evenly"
            )
        if len(set(self.target_layers)) < len(self.target_layers):
            raise ValueError("target_layers names a layer twice")
        return self

    @property
    def heads(self) -> int:
        return len(self.ngram_sizes) * self.n_head_per_ngram

    def spec(self, tokenizer: Tokenizer | None, vocab_size: int) -> EngramSpec:
        used: set[int] = set()  # no prime serves two heads, even in different layers
        return EngramSpec(
            layers={
                layer: HashSpec(
                    multipliers=tuple(self._multipliers(layer)), primes=tuple(self._primes(used))
                )
                for layer in sorted(self.target_layers)
            },
            pad_id=self.pad_id,
            id_map=self._id_map(tokenizer, vocab_size),
            d_mem=self.embedding_dim // self.heads,
            branches=self.hc_mult,
            fusion="normed_conv",
            kernel_size=self.conv_kernel_size,
            dilation=self.conv_dilation or max(self.ngram_sizes),
        )

    def _multipliers(self, layer: int) -> Iterator[tuple[int, ...]]:
        """A shorter order reads the oldest tokens of the window, and so misses the current one.

        That is a slip in the library, but the weights were trained with it.
        """
        span, bound = max(self.ngram_sizes), (2**63 - 1) // self.compressed_vocab_size // 2
        drawn = np.random.default_rng(self.seed + 10007 * layer).integers(bound, size=span)
        odd = tuple((2 * drawn + 1).tolist())
        for order in self.ngram_sizes:
            yield from [odd[:order] + (0,) * (span - order)] * self.n_head_per_ngram

    def _primes(self, used: set[int]) -> Iterator[int]:
        for size in self.engram_vocab_size_per_ngram[: len(self.ngram_sizes)]:
            search = primes_from(size // self.n_head_per_ngram)
            for _ in range(self.n_head_per_ngram):
                prime = next(prime for prime in search if prime not in used)
                used.add(prime)
                yield prime

    def _id_map(self, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[int, ...] | None:
        if not self.enable_tokenizer_compression:
            return None
        if tokenizer is None:
            raise CheckpointError(
                "The adapter merges ids by their text, so it needs the tokenizer.json that it was "
                "trained with, in its own folder or the base model's."
            )
        merged = merged_ids(tokenizer)
        if (count := len(set(merged))) != self.compressed_vocab_size:
            raise CheckpointError(
                f"The adapter was trained with another tokenizer ({self.tokenizer_name_or_path}): "
                f"its compressed_vocab_size is {self.compressed_vocab_size:,}, and this one gives "
                f"{count:,}. Put the right tokenizer.json in the adapter's folder."
            )
        if not 0 <= self.pad_id < max(vocab_size, len(merged)):
            raise CheckpointError(f"The adapter's pad_id ({self.pad_id}) is not in the vocabulary.")
        return (*merged, *range(len(merged), vocab_size))  # added tokens stand for themselves


def merged_ids(tokenizer: Tokenizer) -> list[int]:
    """Numbers tokens by their text without case, accents or outer spaces, in order of first use."""
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()
    tokens = [[token] for token in range(tokenizer.get_vocab_size(with_added_tokens=False))]
    numbers: dict[str, int] = {}
    merged = []
    for token, text in enumerate(tokenizer.decode_batch(tokens, skip_special_tokens=False)):
        if "\ufffd" in text:  # part of a character
            key = str(tokenizer.id_to_token(token))
        elif (key := fold.normalize_str(text)) != " ":
            # The library turns this private-use character into a space, as a side effect.
            key = strip.normalize_str(key).replace("\ue000", " ") or text
        merged.append(numbers.setdefault(key, len(numbers)))
    return merged
