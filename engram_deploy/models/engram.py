"""The Engram layer: hash the n-grams ending at each token, look them up, gate and fuse."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engram_deploy.models.past import Past
from engram_deploy.models.spec import EngramSpec
from engram_deploy.models.unfilled import unfilled


class RMSNorm(nn.Module):
    """Computed in fp32. With several groups, each is normed apart and has its own weights."""

    def __init__(self, size: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.size, self.eps, self.groups = size, eps, groups
        self.weight = nn.Parameter(torch.ones(groups * size))

    def forward(self, x: Tensor) -> Tensor:  # [..., size], or [..., groups or 1, size]
        weight = self.weight if self.groups == 1 else self.weight.view(self.groups, self.size)
        return F.rms_norm(x.float(), (self.size,), eps=self.eps).to(x.dtype) * weight


class NgramHash(nn.Module):
    """Ids to one row number per head, counted within that head's own table."""

    multipliers: Tensor
    primes: Tensor
    id_map: Tensor | None

    def __init__(self, spec: EngramSpec, layer: int) -> None:
        super().__init__()
        self.layer, self.span, self.pad_id = layer, spec.span, spec.pad_id
        constants = spec.layers[layer]
        for name, values in [
            ("multipliers", constants.multipliers),
            ("primes", constants.primes),
            ("id_map", spec.id_map),
        ]:
            # Real tensors even when the weights are built on the meta device: no file has them.
            buffer = None if values is None else torch.tensor(values, device="cpu")
            self.register_buffer(name, buffer, persistent=False)

    def window(self, ids: Tensor, past: Past) -> Tensor:
        """The ids to hash, behind those before them: `[B, span - 1 + T]`."""
        ids = past.prepend(f"ids.{self.layer}", ids, self.span - 1, self.pad_id)
        return ids if self.id_map is None else self.id_map[ids]

    def forward(self, ids: Tensor, past: Past) -> Tensor:  # [B, T] -> [B, T, heads]
        length, ids = ids.shape[1], self.window(ids, past)
        mix = ids[:, :length, None] * self.multipliers[:, 0]
        for age in range(1, self.span):
            mix = mix ^ (ids[:, age : age + length, None] * self.multipliers[:, age])
        return mix % self.primes


class Table(nn.Module):
    """Every head's rows, end to end."""

    offsets: Tensor

    def __init__(self, spec: EngramSpec, layer: int) -> None:
        super().__init__()
        constants = spec.layers[layer]
        self.emb = nn.Embedding(constants.rows, spec.d_mem)
        nn.init.normal_(self.emb.weight, std=0.02)
        self.register_buffer("offsets", torch.tensor(constants.offsets, device="cpu"))

    def forward(self, rows: Tensor) -> Tensor:  # [B, T, heads] -> [B, T, heads * d_mem]
        return self.emb(rows + self.offsets).flatten(2)


class Engram(nn.Module):
    """Returns what to add to `hidden`: `[B, T, dim]`, or with streams `[B, T, branches, dim]`."""

    def __init__(self, spec: EngramSpec, layer: int, dim: int) -> None:
        super().__init__()
        self.spec, self.layer, self.dim = spec, layer, dim
        memory, channels = spec.heads * spec.d_mem, spec.branches * dim
        self.hash = NgramHash(spec, layer)
        self.embedding = Table(spec, layer)
        self.value_proj = nn.Linear(memory, dim, bias=spec.biases)
        self.key_proj = nn.Linear(memory, channels, bias=spec.biases)
        self.norm_q = RMSNorm(dim, spec.norm_eps, spec.branches)
        self.norm_k = RMSNorm(dim, spec.norm_eps, spec.branches)
        if spec.fusion == "normed_conv":
            self.norm_conv = RMSNorm(dim, spec.fusion_norm_eps, spec.branches)
        # The fusion starts at zero, so that training begins from the gated value alone.
        if spec.fusion in ("conv", "normed_conv"):
            self.conv = nn.Conv1d(
                channels,
                channels,
                spec.kernel_size,
                dilation=spec.dilation,
                groups=channels,
                bias=False,
            )
            nn.init.zeros_(self.conv.weight)
        elif spec.fusion == "mlp":
            widen = nn.Linear(spec.kernel_size * channels, 2 * channels, bias=False)
            narrow = nn.Linear(2 * channels, channels, bias=False)
            nn.init.zeros_(narrow.weight)
            self.fusion_mlp = nn.Sequential(widen, nn.GELU(), narrow)

    @classmethod
    def from_tensors(
        cls, spec: EngramSpec, layer: int, dim: int, tensors: Mapping[str, Tensor]
    ) -> Self:
        """It shares `tensors`, which go by their names in the whole model."""
        with unfilled():
            module = cls(spec, layer, dim)
        own = {name: tensors[f"engrams.{layer}.{name}"] for name, _ in module.named_parameters()}
        module.load_state_dict(module.state_dict() | own, assign=True)
        return module.requires_grad_(False)

    def forward(self, hidden: Tensor, ids: Tensor, past: Past | None = None) -> Tensor:
        past = past or Past()
        memory = self.embedding(self.hash(ids, past)).to(hidden.dtype)
        keys = self.norm_k(self.key_proj(memory).unflatten(2, (-1, self.dim)))
        queries = self.norm_q(hidden if self.spec.streams else hidden[:, :, None])
        score = (queries.float() * keys.float()).sum(-1, keepdim=True) / math.sqrt(self.dim)
        gate = torch.sigmoid(
            score.sign() * score.abs().clamp_min(1e-6).sqrt() / self.spec.gate_temp
        )
        values = gate.to(hidden.dtype) * self.value_proj(memory)[:, :, None]
        if self.spec.fusion != "none":
            values = values + self._fuse(values, past).unflatten(2, (-1, self.dim))
        return values if self.spec.streams else values.sum(2)

    def _fuse(self, values: Tensor, past: Past) -> Tensor:  # -> [B, T, branches * dim]
        spec, length = self.spec, values.shape[1]
        frames = (self.norm_conv(values) if spec.fusion == "normed_conv" else values).flatten(2)
        frames = past.prepend(f"frames.{self.layer}", frames, spec.lookback, 0)
        if spec.lookahead:
            frames = F.pad(frames, (0, 0, 0, spec.lookahead))
        if spec.fusion == "mlp":
            starts = range(0, spec.reach + 1, spec.dilation)
            return self.fusion_mlp(torch.cat([frames[:, s : s + length] for s in starts], dim=2))
        mixed = self.conv(frames.transpose(1, 2)).transpose(1, 2)
        return F.silu(mixed) if spec.fusion == "normed_conv" else mixed
