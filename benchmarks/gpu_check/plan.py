"""What the check runs: its models in order of value, each model's rows, and who runs them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.genomes import write_reads, write_sites
from benchmarks.models import CONFIGS
from engram_deploy.bench.timing import Workload

EAGER, COMPILED = "eager", "compiled"
BASELINES = EAGER, COMPILED  # any other side is one of our backends
TOP_P = 0.9
_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Row:
    job: str  # "generate", "score", "embed" or "variants"
    count: int  # of prompts, records or sites
    length: int = 0  # new tokens, or bases in a record or window; 0 for reads of mixed lengths
    sampled: bool = False

    @property
    def amount(self) -> tuple[int, str]:
        """How much one run does, and of what."""
        if self.job in ("generate", "score"):
            return self.count * self.length, "tokens" if self.job == "generate" else "bases"
        return self.count, "reads" if self.job == "embed" else "sites"

    def __str__(self) -> str:
        if self.job == "generate":
            kind = "sampled" if self.sampled else "greedy"
            return f"`generate`, {kind}, {self.count} x {self.length} tokens"
        if self.job == "variants":
            return f"`variants`, {self.count:,} sites, window {self.length}"
        length = f"{self.length:,}" if self.length else "80 to 150"
        return f"`{self.job}`, {self.count:,} x {length} bases"

    def prompts(self, vocab_size: int) -> list[list[int]]:
        return Workload(self.count, _PROMPT_TOKENS, 0).ids(vocab_size).tolist()

    def files(self, folder: Path) -> tuple[Path, ...]:
        if self.job == "variants":
            return write_sites(folder, self.count)
        lengths = (self.length, self.length) if self.length else ()
        return (write_reads(folder, self.count, *lengths),)


@dataclass(frozen=True)
class Subject:
    title: str
    rows: list[Row]
    batch_tokens: int  # in each of PyTorch's batches
    engine: dict[str, Any]  # for `build_engine`
    decoder: dict[str, Any] | None = None  # its config
    encoder: dict[str, Any] = field(default_factory=dict)  # if it is no decoder: its sizes


def subjects(rehearsal: bool) -> dict[str, Subject]:
    return _REHEARSED if rehearsal else _REAL


def _decoding(rows: int, tokens: int) -> list[Row]:
    return [Row("generate", n, tokens, sampled) for n in (1, rows) for sampled in (False, True)]


_DNA = CONFIGS["dna-letters"]
_REAL = {
    "encoder": Subject(
        "Masked encoder: ModernBERT for DNA, 9 layers of 512, with two Engram layers",
        [Row("variants", 1024, 512), Row("embed", 10_000), Row("score", 4, 510)],
        64 * 514,
        {"max_batch": 64, "max_chunk": 544},
    ),
    "dna": Subject(
        "`dna`: a decoder of 26M dense weights, with two Engram layers",
        [
            *_decoding(32, 128),
            Row("score", 512, 2000),
            Row("embed", 10_000),
            Row("variants", 256, 512),
        ],
        1 << 15,
        {"max_batch": 64, "max_chunk": 512},
        _DNA,
    ),
    "large": Subject(
        "A decoder of 1B dense weights and a vocabulary of 32,000, with two Engram layers",
        [*_decoding(32, 128), Row("score", 32, 2000)],
        1 << 13,
        {"max_batch": 32, "max_chunk": 256},
        _DNA
        | {"vocab_size": 32_000, "dim": 2048, "n_layers": 16, "hidden_dim": 8192}
        | {"n_heads": 32, "n_kv_heads": 8},
    ),
}

_TINY_ENGRAM = {"ngram_orders": [3], "d_mem": 8, "layer_inject_ids": [1]}
_REHEARSED = {
    "encoder": Subject(
        "A tiny masked encoder",
        [Row("variants", 6, 32), Row("embed", 6), Row("score", 6, 20)],
        400,
        {},
        encoder={"layers": 2, "width": 64} | _TINY_ENGRAM,
    ),
    "dna": Subject(
        "A tiny decoder",
        [*_decoding(3, 16), Row("score", 6, 100), Row("embed", 6), Row("variants", 6, 32)],
        400,
        {},
        _DNA
        | {"dim": 32, "n_layers": 2, "hidden_dim": 64, "n_heads": 4, "n_kv_heads": 2}
        | {"max_seq_len": 256, "engram": _TINY_ENGRAM},
    ),
}
