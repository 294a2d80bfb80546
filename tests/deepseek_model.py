"""A model with the structure of DeepSeek's reference file, on constants recorded from that file."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.conftest import DATA
from tests.small_models import named_weight

RECORDED = dict(np.load(DATA / "deepseek.npz"))
DIM, STREAMS, VOCABULARY, LAYERS = 16, 3, 320, (0, 2)


class Mapping:
    """Its hash runs in NumPy, so that no exporter can trace it."""

    def __init__(self):
        self.compressed_tokenizer = SimpleNamespace(lookup_table=RECORDED["id_map"])
        self.pad_id = int(RECORDED["pad_id"])
        self.layer_multipliers = {i: RECORDED[f"multipliers_{i}"] for i in LAYERS}
        self.vocab_size_across_layers = {i: RECORDED[f"primes_{i}"].tolist() for i in LAYERS}

    def rows(self, ids, layer):
        mapped = self.compressed_tokenizer.lookup_table[ids.numpy()]
        padded = np.pad(mapped, [(0, 0), (3, 0)], constant_values=self.pad_id)
        windows = np.lib.stride_tricks.sliding_window_view(padded, 4, axis=1)[..., ::-1]
        mixes = np.bitwise_xor.accumulate(windows * self.layer_multipliers[layer], axis=2)
        return torch.from_numpy(
            mixes[..., 1:, None] % self.vocab_size_across_layers[layer]
        ).flatten(2)


def each_stream(make):
    return nn.ModuleList(make() for _ in range(STREAMS))


def by_stream(parts, x):
    return torch.stack([part(y) for part, y in zip(parts, x.unbind(2), strict=True)], 2)


class Layer(nn.Module):
    activation = staticmethod(F.silu)

    def __init__(self, mapping, layer_id):
        super().__init__()
        self.hash_mapping, self.layer_id = mapping, layer_id
        primes = np.ravel(mapping.vocab_size_across_layers[layer_id])
        self.multi_head_embedding, self.short_conv = nn.Module(), nn.Module()
        self.multi_head_embedding.register_buffer("offsets", torch.tensor(primes.cumsum() - primes))
        self.multi_head_embedding.embedding = nn.Embedding(primes.sum(), 4)
        width = STREAMS * DIM
        self.short_conv.conv = nn.Conv1d(width, width, 4, dilation=4, groups=width, bias=False)
        self.short_conv.norms = each_stream(lambda: nn.RMSNorm(DIM, 1e-5))
        self.value_proj, self.key_projs = (
            nn.Linear(24, DIM),
            each_stream(lambda: nn.Linear(24, DIM)),
        )
        self.norm1, self.norm2 = (each_stream(lambda: nn.RMSNorm(DIM)) for _ in range(2))

    def forward(self, hidden_states, input_ids):  # [B, T, streams, dim] in and out
        table, rows = self.multi_head_embedding, self.hash_mapping.rows(input_ids, self.layer_id)
        memory = table.embedding(rows + table.offsets).flatten(2)
        keys = by_stream(
            self.norm1, torch.stack([project(memory) for project in self.key_projs], 2)
        )
        score = (keys * by_stream(self.norm2, hidden_states)).sum(3, keepdim=True) / DIM**0.5
        values = (score.sign() * score.abs().clamp(min=1e-6).sqrt()).sigmoid()
        values = values * self.value_proj(memory)[:, :, None]
        frames = F.pad(by_stream(self.short_conv.norms, values).flatten(2).mT, (12, 0))
        return values + self.activation(self.short_conv.conv(frames)).mT.reshape(values.shape)


class Model(nn.Module):
    """It has no attention, and more ids than its tokenizer, as that file's own model does."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, DIM), nn.Linear(DIM, VOCABULARY)
        self.blocks, mapping = nn.ModuleList(nn.Module() for _ in range(3)), Mapping()
        for index in LAYERS:
            self.blocks[index].engram = Layer(mapping, index)
        for name, weight in self.named_parameters():
            weight.data = named_weight(name, weight.shape)

    def forward(self, input_ids):
        h = self.tokens(input_ids)[:, :, None].expand(-1, -1, STREAMS, -1)
        for index in LAYERS:
            h = h + self.blocks[index].engram(hidden_states=h, input_ids=input_ids)
        return self.head(h.sum(2))
