"""What a model computes, as plain data. Every source format is reduced to this."""

from itertools import accumulate
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 20
MAX_VOCABULARY = 1 << 26

Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Int64 = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class HashSpec(Frozen):
    """One layer's hash: `row = offset + XOR(id * multiplier) mod prime`, for each head.

    Products wrap around in int64, and the remainder is never negative.
    """

    multipliers: tuple[tuple[Int64, ...], ...]  # [heads, span], oldest token first; 0 ignores one
    primes: tuple[PositiveInt, ...]  # [heads]

    @model_validator(mode="after")
    def _is_a_matrix(self) -> Self:
        spans = {len(head) for head in self.multipliers}
        if len(self.multipliers) != len(self.primes) or len(spans) != 1 or 0 in spans:
            raise ValueError("the hash needs one prime and one equally long row for each head")
        return self

    @property
    def heads(self) -> int:
        return len(self.primes)

    @property
    def span(self) -> int:
        return len(self.multipliers[0])

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where each head's rows start in the layer's one table."""
        return tuple(accumulate(self.primes[:-1], initial=0))

    @property
    def rows(self) -> int:
        return sum(self.primes)


class EngramSpec(Frozen):
    """Engram layers that share their settings and differ in their hash constants."""

    layers: dict[NonNegativeInt, HashSpec]  # by the block that each one precedes, ascending
    pad_id: Int64  # stands for the tokens before the start
    id_map: tuple[NonNegativeInt, ...] | None = None  # applied to ids and pad before hashing
    d_mem: Width
    branches: Width = 1  # share the value; have their own keys, norms and conv; are summed
    streams: bool = False  # instead, each branch reads and returns a residual stream of its own
    biases: bool = False  # of the key and value projections
    norm_eps: Positive = 2.0**-23  # torch.nn.RMSNorm's default in fp32
    gate_temp: Positive = 1.0
    # v + conv(v), v + MLP(taps of v), v + SiLU(conv(RMSNorm(v))), or v alone.
    fusion: Literal["conv", "mlp", "normed_conv", "none"]
    fusion_norm_eps: Positive = 1e-5
    kernel_size: Width
    dilation: Width
    centred: bool = False  # the taps lie on both sides of a token instead of before it

    @model_validator(mode="after")
    def _layers_are_alike(self) -> Self:
        if len({(layer.heads, layer.span) for layer in self.layers.values()}) != 1:
            raise ValueError("every Engram layer needs the same number of heads and span")
        if list(self.layers) != sorted(self.layers):
            raise ValueError("Engram layers must be listed in ascending order")
        return self

    @property
    def heads(self) -> int:
        """Heads in each layer."""
        return next(iter(self.layers.values())).heads

    @property
    def span(self) -> int:
        return next(iter(self.layers.values())).span

    @property
    def reach(self) -> int:
        """Distance from the fusion's first tap to its last."""
        return 0 if self.fusion == "none" else (self.kernel_size - 1) * self.dilation

    @property
    def lookback(self) -> int:
        return self.reach // 2 if self.centred else self.reach

    @property
    def lookahead(self) -> int:
        return self.reach - self.lookback


def table_name(layer: int) -> str:
    """The name of an Engram layer's table among the reference model's tensors."""
    return f"engrams.{layer}.embedding.emb.weight"


class RopeScaling(Frozen):
    """Llama 3's stretching of the slow rotations."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: PositiveInt

    @model_validator(mode="after")
    def _band_has_width(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class ModelSpec(Frozen):
    """A LLaMA-style decoder, with or without Engram."""

    vocab_size: int = Field(gt=0, le=MAX_VOCABULARY)
    dim: Width
    n_layers: int = Field(gt=0, le=MAX_LAYERS)
    n_heads: Width
    n_kv_heads: Width
    head_dim: Width
    hidden_dim: Width
    max_seq_len: PositiveInt
    rope_theta: Positive
    rope_scaling: RopeScaling | None = None
    norm_eps: Positive = 1e-6
    qkv_bias: bool = False
    qk_norm: bool = False  # RMSNorm over each query and key head, before the rotation
    tied: bool = True  # the output head is the token embedding
    engram: EngramSpec | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.n_heads % self.n_kv_heads:
            raise ValueError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"rotary embeddings need an even head size, not {self.head_dim}")
        if self.engram and self.engram.streams:
            raise ValueError("this decoder has one residual stream, and its Engram layers several")
        if self.engram and max(self.engram.layers) >= self.n_layers:
            raise ValueError(
                f"layer_inject_ids names block {max(self.engram.layers)}, "
                f"but the model's blocks are 0 to {self.n_layers - 1}"
            )
        return self

    @property
    def tables(self) -> list[str]:
        return [table_name(layer) for layer in self.engram.layers] if self.engram else []

    @property
    def causal(self) -> bool:
        return self.engram is None or self.engram.lookahead == 0


class TracedSpec(Frozen):
    """What is known of a decoder that was traced from a module. Its graph holds the rest."""

    module: str  # the class's name
    vocab_size: int = Field(gt=0, le=MAX_VOCABULARY)
    dim: Width  # of what the output matrix reads
    n_layers: NonNegativeInt  # of attention
    n_heads: NonNegativeInt  # in the widest of those
    engram: EngramSpec | None = None  # numbered in the module's order, with the first's fusion

    causal: ClassVar[bool] = True


DecoderSpec = ModelSpec | TracedSpec


class ChatSpec(Frozen):
    template: str  # Jinja
    tool_template: str | None = None  # takes its place where there are tools
    tokens: dict[str, str]  # the special tokens that the template may name, such as `bos_token`


class TextSpec(Frozen):
    """How text becomes ids, and the defaults for generating. A tokenizer is a file of its own."""

    alphabet: dict[str, NonNegativeInt] | None = None
    stop_ids: tuple[NonNegativeInt, ...] = ()
    chat: ChatSpec | None = None
    repetition_penalty: Positive = 1.0
    banned_ids: tuple[NonNegativeInt, ...] = ()
    banned_first_ids: tuple[NonNegativeInt, ...] = ()  # only as the first new token
