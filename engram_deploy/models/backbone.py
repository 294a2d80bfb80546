"""A LLaMA-style decoder with Engram layers, under upstream's tensor names."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engram_deploy.models.engram import Engram, RMSNorm
from engram_deploy.models.past import Past
from engram_deploy.models.spec import ModelSpec
from engram_deploy.models.unfilled import unfilled


def rope_frequencies(spec: ModelSpec) -> Tensor:  # [head_dim / 2]
    exponents = torch.arange(0, spec.head_dim, 2, device="cpu").float() / spec.head_dim
    frequencies = 1.0 / spec.rope_theta**exponents
    if (scaling := spec.rope_scaling) is None:
        return frequencies
    turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies


def rope_angles(spec: ModelSpec, length: int) -> Tensor:  # [length, head_dim / 2]
    """In fp32, as in training: more precise angles would be 1e-4 away by position 2,000."""
    return torch.arange(length, device="cpu").float()[:, None] * rope_frequencies(spec)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, spec.head_dim
        self.wq = nn.Linear(spec.dim, spec.n_heads * spec.head_dim, bias=spec.qkv_bias)
        self.wk = nn.Linear(spec.dim, spec.n_kv_heads * spec.head_dim, bias=spec.qkv_bias)
        self.wv = nn.Linear(spec.dim, spec.n_kv_heads * spec.head_dim, bias=spec.qkv_bias)
        self.wo = nn.Linear(spec.n_heads * spec.head_dim, spec.dim, bias=False)
        self.q_norm = RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Past) -> Tensor:
        q, k, v = (  # [B, heads, T, head_dim]
            project(x).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.wq, self.wk, self.wv)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed = past.attend(self.layer, _rotate(q, cos, sin), _rotate(k, cos, sin), v)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.w1 = nn.Linear(spec.dim, spec.hidden_dim, bias=False)
        self.w2 = nn.Linear(spec.hidden_dim, spec.dim, bias=False)
        self.w3 = nn.Linear(spec.dim, spec.hidden_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.norm1 = RMSNorm(spec.dim, spec.norm_eps)
        self.attention = Attention(spec, layer)
        self.norm2 = RMSNorm(spec.dim, spec.norm_eps)
        self.feed_forward = FeedForward(spec)

    def forward(self, h: Tensor, cos: Tensor, sin: Tensor, past: Past) -> Tensor:
        h = h + self.attention(self.norm1(h), cos, sin, past)
        return h + self.feed_forward(self.norm2(h))


class Transformer(nn.Module):
    """`[B, T]` ids to `[B, T, vocab]` logits."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.token_emb = nn.Embedding(spec.vocab_size, spec.dim)
        nn.init.normal_(self.token_emb.weight, std=0.02)
        self.engrams = nn.ModuleDict()
        if spec.engram:
            for layer in spec.engram.layers:
                self.engrams[str(layer)] = Engram(spec.engram, layer, spec.dim)
        self.layers = nn.ModuleList(Block(spec, layer) for layer in range(spec.n_layers))
        self.norm = RMSNorm(spec.dim, spec.norm_eps)
        self.output = nn.Linear(spec.dim, spec.vocab_size, bias=False)
        if spec.tied:
            self.output.weight = self.token_emb.weight
        self.frequencies = rope_frequencies(spec)  # not a buffer, which `.half()` would round

    @classmethod
    def from_tensors(cls, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> Self:
        """An fp32 model for inference. It shares fp32 tensors instead of copying them."""
        with unfilled():
            model = cls(spec)
        state = model.state_dict() | {
            # Tables keep their stored type, or one larger than memory could not be used.
            name: tensor if name in spec.tables else tensor.float()
            for name, tensor in tensors.items()
        }
        if spec.tied:
            state["output.weight"] = state["token_emb.weight"]
        model.load_state_dict(state, assign=True)
        return model.eval().requires_grad_(False)

    def dense_layers(self) -> dict[str, nn.Linear]:
        """By the name of their weight in a checkpoint, where a tied head is the embedding."""
        layers = {f"{n}.weight": m for n, m in self.named_modules() if isinstance(m, nn.Linear)}
        if self.spec.tied:
            layers["token_emb.weight"] = layers.pop("output.weight")
        return layers

    def hidden(self, ids: Tensor, past: Past) -> Tensor:  # [B, T, dim], before the last norm
        h = self.token_emb(ids)
        angles = past.positions(ids).float()[:, None] * self.frequencies.to(h.device)
        angles = torch.cat([angles, angles], dim=-1)
        cos, sin = angles.cos().to(h.dtype), angles.sin().to(h.dtype)
        for layer, block in enumerate(self.layers):
            if str(layer) in self.engrams:
                h = h + self.engrams[str(layer)](h, ids, past)
            h = block(h, cos, sin, past)
        return h

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.output(self.norm(self.hidden(input_ids, Past())))


@torch.no_grad()
def randomize(model: nn.Module, seed: int = 0) -> None:
    """Makes every weight matter. A fresh model's zero fusion and unit norms hide state bugs."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            mean, spread = (0.0 if name.endswith("bias") else 1.0), 0.2
        elif name.endswith(("conv.weight", "embedding.emb.weight")):
            mean, spread = 0.0, 0.5
        else:
            mean, spread = 0.0, weight.shape[1] ** -0.5
        weight.normal_(mean, spread, generator=generator)
