"""Upstream's `EngramConfig`, and its recipe for the hash constants that no checkpoint stores."""

import difflib
import math
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field, model_validator

from engram_deploy.models.spec import MAX_LAYERS, EngramSpec, HashSpec, Int64, Positive, Width

MAX_SPAN = 64
MAX_HEADS = 1024
MAX_KERNEL = 256
MAX_TABLE_ROWS = 1 << 32

# Table sizes by the number of tokens that a pattern reads.
_TABLE_TARGETS = {
    2: 251,
    3: 1009,
    4: 4099,
    5: 16411,
    6: 65537,
    7: 131101,
    8: 262147,
    9: 524309,
    10: 1048583,
    12: 2097169,
}
_OTHER_TABLE_TARGET = 65537
_WILDCARDS = "Xx_"

Span = Annotated[int, Field(gt=0, le=MAX_SPAN)]
Pattern = Annotated[str, Field(min_length=1, max_length=MAX_SPAN)]
TableSize = Annotated[int, Field(gt=0, le=MAX_TABLE_ROWS)]


class UpstreamConfig(BaseModel):
    """Upstream's fields, with upstream's defaults."""

    vocab_size: int | None = None  # upstream's layer never reads it
    pad_id: Int64 = 0
    ngram_orders: tuple[Span, ...] = (3, 4, 5, 6, 8)
    n_heads_per_order: Width = 4
    table_size_targets: dict[int, TableSize] | None = None  # JSON's string keys become integers
    d_mem: Width = 64
    hidden_size: Width | None = None
    kernel_size: int = Field(default=4, gt=0, le=MAX_KERNEL)
    layer_inject_ids: tuple[Annotated[int, Field(ge=0, lt=MAX_LAYERS)], ...] = (1, 6)
    seed: Int64 = 0
    use_conv: bool = True
    gate_temp: Positive = 1.0
    fusion_type: Literal["conv", "mlp"] = "conv"
    conv_causal: bool = True
    gapped_patterns: tuple[Pattern, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _names_are_known(cls, fields: Any) -> Any:
        """A misspelt `seed` would take the default, load cleanly and read the wrong rows."""
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                close = difflib.get_close_matches(str(name).lower(), cls.model_fields, n=1)
                hint = f" (did you mean {close[0]!r}?)" if close else ""
                raise ValueError(f"unknown Engram field {name!r}{hint}")
        return fields

    @model_validator(mode="after")
    def _has_heads(self) -> Self:
        patterns = len(self.ngram_orders) + len(self.gapped_patterns or ())
        if not 0 < patterns * self.n_heads_per_order <= MAX_HEADS:
            raise ValueError(
                f"ngram_orders, gapped_patterns and n_heads_per_order give "
                f"{patterns * self.n_heads_per_order} heads; a layer needs 1 to {MAX_HEADS}"
            )
        return self

    def spec(self) -> EngramSpec | None:
        if not self.layer_inject_ids:
            return None
        patterns = ["o" * order for order in self.ngram_orders] + list(self.gapped_patterns or ())
        primes = tuple(self._primes(patterns))
        return EngramSpec(
            layers={
                layer: HashSpec(
                    multipliers=tuple(self._multipliers(patterns, layer)), primes=primes
                )
                for layer in sorted(set(self.layer_inject_ids))
            },
            pad_id=self.pad_id,
            d_mem=self.d_mem,
            gate_temp=self.gate_temp,
            fusion=self.fusion_type if self.use_conv else "none",
            kernel_size=self.kernel_size,
            dilation=max(map(len, patterns)),
            # Upstream's MLP fusion looks back whatever `conv_causal` says.
            centred=self.use_conv and self.fusion_type == "conv" and not self.conv_causal,
        )

    def _primes(self, patterns: list[str]) -> Iterator[int]:
        """For each head, the first unused prime from one below its pattern's target."""
        targets = _TABLE_TARGETS | (self.table_size_targets or {})
        used: set[int] = set()
        searches: dict[int, Iterator[int]] = {}
        for pattern in patterns:
            target = targets.get(sum(c not in _WILDCARDS for c in pattern), _OTHER_TABLE_TARGET)
            search = searches.setdefault(target, primes_from(target - 1))
            for _ in range(self.n_heads_per_order):
                prime = next(prime for prime in search if prime not in used)
                used.add(prime)
                yield prime

    def _multipliers(self, patterns: list[str], layer: int) -> Iterator[tuple[int, ...]]:
        """Odd numbers below 2^50 from torch's CPU generator, drawn newest token first."""
        generator = torch.Generator().manual_seed(self.seed + 10007 * (layer + 1))
        span = max(map(len, patterns))
        for pattern in patterns:
            shape = (self.n_heads_per_order, len(pattern))
            drawn = torch.randint(1 << 49, shape, generator=generator, device="cpu")
            for head in (2 * drawn + 1).flip(1).tolist():
                read = [0 if c in _WILDCARDS else m for c, m in zip(pattern, head, strict=True)]
                yield (0,) * (span - len(pattern)) + tuple(read)


def primes_from(start: int) -> Iterator[int]:
    for number in count(max(2, start)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
