"""The inputs that parity is checked on, and the ways they are fed."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle
from typing import TYPE_CHECKING, Self

import numpy as np

from engram_deploy.models.spec import DecoderSpec, ModelSpec
from engram_deploy.runtimes import Model

if TYPE_CHECKING:
    from torch import nn

SAMPLE = "your sample"
STEP_CASES = ("ragged", "token by token", "batched")  # enough for a graph that is not being run
_EVERY_LENGTH_UP_TO = 40  # beyond it, only the lengths around each of the fusion's taps
_CHUNKS = (1, 7, 2, 13, 3, 1, 29)
_LONG_CHUNK = 1024
_LONG_LOGITS = 1 << 25  # with a large vocabulary, only some of a long row's positions are compared
_LONG_AT_LEAST = 600  # over two of the runtime's chunks
# What one pass over the long row may take. They are fixed, so that every machine checks the same.
_OPERATIONS, _BYTES = 1e12, 4e9

# Ids for a row of at most the given length.
Draw = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Extent:
    """How much the loaded bundle takes, and so how much there is to check."""

    length: int
    rows: int
    is_chosen: bool = False  # the user has asked for this length, whatever it costs

    @classmethod
    def of(cls, model: Model, check_length: int | None) -> Self:
        uncut = None if model.bundle.manifest.model.decodes else model.limits.max_step
        length = min(filter(None, [model.max_length, uncut, check_length]))
        return cls(length, model.rows_at_once, check_length is not None)

    def affordable(self, cost: Callable[[int], tuple[float, float]]) -> int:
        """The longest row whose `cost`, in operations and in bytes, is within bounds."""

        def too_dear(length: int) -> bool:
            operations, size = cost(length)
            return length > _LONG_AT_LEAST and (operations > _OPERATIONS or size > _BYTES)

        lengths = range(1, self.length + 1)
        return self.length if self.is_chosen else bisect.bisect(lengths, False, key=too_dear)


@dataclass(frozen=True)
class Case:
    name: str
    rows: list[np.ndarray]
    feeds: list[list[int]]  # for each call, how many ids each row takes
    rewinds: bool = False  # each feed follows wrong ids that were then rewound
    inputs: dict[str, np.ndarray] | None = None  # for an encoder, in place of feeds
    kept: np.ndarray | None = None  # [B, T]: false where those inputs are padding
    asked: range | None = None  # the only positions that an encoder is asked for
    positions: np.ndarray | None = None  # of a single row, if not all of them are compared

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    def locate(self) -> tuple[np.ndarray, ...]:
        """The row and position of each entry of an output, in which rows lie end to end."""
        if self.kept is not None:
            return np.nonzero(self.kept)
        if self.positions is not None:
            return np.zeros_like(self.positions), self.positions
        lengths = [len(ids) for ids in self.rows]
        rows = np.repeat(np.arange(len(lengths)), lengths)
        return rows, np.concatenate([np.arange(length) for length in lengths])


def at_once(name: str, rows: list[np.ndarray]) -> Case:
    return Case(name, rows, [[len(ids) for ids in rows]])


def one_by_one(name: str, rows: list[np.ndarray]) -> Case:
    """Each row in a call of its own, so that the graph meets each length unpadded."""
    return Case(name, rows, np.diag([len(ids) for ids in rows]).tolist())


def in_chunks(
    name: str, rows: list[np.ndarray], *patterns: tuple[int, ...], rewinds: bool = False
) -> Case:
    """Row `i` takes chunks of the sizes in `patterns[i]`, over and over."""
    left, sizes, feeds = [len(ids) for ids in rows], [cycle(p) for p in patterns], []
    while any(left):
        feeds.append([min(count, next(size)) for count, size in zip(left, sizes, strict=True)])
        left = [count - taken for count, taken in zip(left, feeds[-1], strict=True)]
    return Case(name, rows, feeds, rewinds)


def short_lengths(spec: DecoderSpec) -> list[int]:
    """From 1 to past the point where the fusion's oldest tap has a whole n-gram."""
    if spec.engram is None:
        return list(range(1, 9))
    window = spec.engram.reach + spec.engram.span + 2
    taps = range(0, spec.engram.reach + 1, spec.engram.dilation)
    edges = {tap + shift for tap in taps[:4] for shift in (1, 2)} | {taps[-1] + 1, window}
    return sorted(edges.union(range(1, min(max(window, 8), _EVERY_LENGTH_UP_TO) + 1)))


def decoder_length(spec: ModelSpec, extent: Extent, whole_rows: bool) -> int:
    """`whole_rows` is for a reference that may hold all of a row's logits and attention scores."""
    heads = 2 * (spec.n_heads + spec.n_kv_heads) * spec.head_dim
    weights = spec.dim * (spec.n_layers * (heads + 3 * spec.hidden_dim) + spec.vocab_size)
    pair = 2 * spec.n_layers * spec.n_heads * (spec.head_dim + 32)  # the 32 is for the softmax

    def cost(length: int) -> tuple[float, float]:
        held = 12 * length * (spec.n_heads * length + spec.vocab_size)
        return (2 * weights + pair * length) * length, held * (whole_rows or not spec.causal)

    return extent.affordable(cost)


def module_cost(module: "nn.Module", length: int, output_values: int) -> tuple[float, float]:
    """As for a transformer of its size, which holds every head's scores several times."""
    from torch import nn

    tables = [m.weight for m in module.modules() if isinstance(m, nn.Embedding)]
    width = max((table.shape[1] for table in tables), default=64)
    weights = sum(p.numel() for p in module.parameters()) - sum(t.numel() for t in tables)
    held = 16 * (width // 32 + 1) * length**2 + 16 * output_values
    return 2 * weights * length * (1 + length / (6 * width)), held


def sampled_decoder_cases(
    spec: DecoderSpec, extent: Extent, long: int, sample: list[np.ndarray]
) -> list[Case]:
    """On random ids, and last on the user's `sample` if there is one."""
    rng = np.random.default_rng(0)
    cases = decoder_cases(spec, extent, long, lambda n: rng.integers(spec.vocab_size, size=n))
    return cases + [at_once(SAMPLE, sample)] * bool(sample)


def decoder_cases(spec: DecoderSpec, extent: Extent, long: int | None, draw: Draw) -> list[Case]:
    def rows(*lengths: int) -> list[np.ndarray]:
        return [draw(min(length, extent.length)) for length in lengths]

    lengths = short_lengths(spec)
    medium = max(48, lengths[-1] + 16)
    cases = [one_by_one(f"lengths 1 to {min(lengths[-1], extent.length)}", rows(*lengths))]
    if long:
        cases.append(_long_case(spec, rows(max(long, medium))))
    many = f"{extent.rows} rows"
    if not spec.causal:
        return [
            *cases,
            at_once("batched", rows(medium, medium)),
            at_once(many, rows(*[5] * extent.rows)),
        ]
    ragged = rows(medium, medium // 3, medium // 2)
    prompts = [1 + row % 3 for row in range(extent.rows)]
    return [
        *cases,
        in_chunks("chunked", rows(medium, medium), _CHUNKS, _CHUNKS),
        in_chunks("ragged", ragged, (5, 1, 11), (1, 0, 4), (0, 9, 1, 1), rewinds=True),
        in_chunks("token by token", rows(medium, medium), (1,), (1,)),
        in_chunks(many, rows(*(n + 2 for n in prompts)), *((n, 1, 1) for n in prompts)),
    ]


def _long_case(spec: DecoderSpec, rows: list[np.ndarray]) -> Case:
    case = in_chunks("long", rows, (_LONG_CHUNK,)) if spec.causal else at_once("long", rows)
    length, count = len(rows[0]), max(_LONG_LOGITS // spec.vocab_size, 2)
    if length <= count:
        return case
    # Spread at random, with the last: every position is read by those after it.
    drawn = np.random.default_rng(0).choice(length - 1, count - 1, replace=False)
    return replace(case, positions=np.append(np.sort(drawn), length - 1))
