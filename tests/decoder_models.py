"""Decoders as users have them, each with Engram hooked in, and a check of a bundle against one."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from engram_deploy.checkpoints import spec_from_config
from engram_deploy.checkpoints.live_calls import named_outputs
from engram_deploy.models.backbone import Transformer, randomize
from tests.hooked_models import DIM, VOCABULARY, Memory
from tests.small_models import assert_close, config

CONTEXT = 64
IDS = torch.tensor([[5, 6, 7]])
# What each family needs to be small, or to show its own features within a short context.
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": DIM},
    "phi3": {},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.3},
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mistral": {"sliding_window": 5},
}


def family(model_type, engram=True, **changes):
    import transformers  # here, so that the GPU tests can use this file without it

    fields = {"vocab_size": VOCABULARY, "hidden_size": DIM, "intermediate_size": 48}
    fields |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    fields |= {"max_position_embeddings": CONTEXT, "pad_token_id": 0}
    fields |= {"bos_token_id": 1, "eos_token_id": 2, **FAMILIES.get(model_type, {}), **changes}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **fields)
    )
    if engram:
        hook_in(model, next(part for part in model.modules() if isinstance(part, nn.ModuleList)))
    randomize(model)
    return model.eval()


def hook_in(model, blocks):
    model.memories, seen = nn.ModuleList([Memory(1, True), Memory(2, True, mlp=True)]), {}
    model.register_forward_pre_hook(lambda _, args: seen.update(ids=args[0]))
    for block, memory in zip(blocks, model.memories, strict=False):
        block.register_forward_pre_hook(
            lambda _, args, memory=memory: (args[0] + memory(args[0], seen["ids"]), *args[1:])
        )


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def by_hand(q, k, v, hidden=None):
    """`hidden` gives a mask that is true where a query does not see a key."""
    length = q.shape[-2]
    hidden = torch.ones(length, length).tril() == 0 if hidden is None else hidden
    scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(k.shape[-1]))
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


def distances(x):
    positions = torch.arange(x.shape[-2])
    return positions[:, None] - positions


def with_cap(q, k, v):
    scores = 2 * torch.tanh(torch.einsum("bhqd,bhkd->bhqk", q, k) / 5)
    weights = torch.where(distances(q) >= 0, scores, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bhkd->bhqd", weights, v)


class Block(nn.Module):
    """`attend` takes `[B, heads, T, size]` tensors."""

    def __init__(self, attend, heads=2, feed_forward=True):
        super().__init__()
        self.attend, self.heads = attend, heads
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(DIM),
            nn.Linear(DIM, 3 * DIM),
            nn.Linear(DIM, DIM),
        )
        layers = nn.LayerNorm(DIM), nn.Linear(DIM, 48), nn.GELU(), nn.Linear(48, DIM)
        self.mlp = nn.Sequential(*layers) if feed_forward else None

    def forward(self, h):
        rows, length, _ = h.shape
        parts = self.qkv(self.norm(h)).split(DIM, dim=2)
        q, k, v = (x.view(rows, length, self.heads, -1).transpose(1, 2) for x in parts)
        h = h + self.out(self.attend(q, k, v).transpose(1, 2).contiguous().view(rows, length, DIM))
        return h + self.mlp(h) if self.mlp else h


class Decoder(nn.Module):
    """Learned positions, a tied head, and any `blocks`. `last` cuts the hidden states down."""

    def __init__(self, *blocks, last=None, engram=False, context=CONTEXT):
        super().__init__()
        self.config, self.last = SimpleNamespace(block_size=context), last
        self.tokens, self.places = nn.Embedding(VOCABULARY, DIM), nn.Embedding(context, DIM)
        self.blocks = nn.ModuleList(x if isinstance(x, nn.Module) else Step(x) for x in blocks)
        self.dropout, self.norm, self.head = (
            nn.Dropout(0.5),
            nn.LayerNorm(DIM),
            nn.Linear(DIM, VOCABULARY, False),
        )
        self.head.weight = self.tokens.weight
        if engram:
            hook_in(self, self.blocks)
        randomize(self)
        self.eval()

    def forward(self, idx, targets=None):
        assert idx.shape[1] <= self.config.block_size
        h = self.dropout(self.tokens(idx) + self.places(torch.arange(idx.shape[1])))
        for block in self.blocks:
            h = block(h)
        h = self.norm(h)
        if targets is None:
            return self.head(self.last(h) if self.last else h), None
        logits = self.head(h)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Step(nn.Module):
    """A function of the hidden states, and of `parts` that have weights."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, h):
        return self.function(h, **self.parts)


class Stored(nn.Module):
    """Attention by hand, under a mask that it keeps for the whole context."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.ones(1, 1, CONTEXT, CONTEXT).tril())

    def forward(self, q, k, v):
        return by_hand(q, k, v, self.bias[:, :, : q.shape[2], : q.shape[2]] == 0)


def nano():
    """nanoGPT's layout: `(logits, loss)`, and without targets only the last position's logits."""
    return Decoder(Block(fused), Block(Stored()), last=lambda h: h[:, [-1], :], engram=True)


def capped():
    """Its heads are too small for the fused kernels, and those of one layer cap their scores."""
    return Decoder(Block(with_cap, heads=4), Block(fused, heads=4), engram=True)


def upstream_kind():
    model = Transformer(spec_from_config(config(max_seq_len=CONTEXT)))
    model.config = SimpleNamespace(max_seq_len=CONTEXT)
    randomize(model)
    return model.eval()


ELEVEN = {"nano": nano, "upstream": upstream_kind} | {
    name: partial(family, name) for name in FAMILIES
}


@torch.no_grad()
def own_logits(module, ids):
    ids = torch.tensor([list(ids)])
    arguments = (ids, ids) if isinstance(module, Decoder) else (ids,)
    return named_outputs(module(*arguments))["logits"][0].numpy()


def assert_decodes_like(model, module, seed=0, steps=12, tolerance=1e-4):
    """Feeds three rows at random, with rewinds, and at last fills one up to the context."""
    rng, rows = np.random.default_rng(seed), [[], [], []]
    with model.batch(len(rows)) as batch:
        for step in range(steps + 1):
            counts = rng.choice([0, 1, 1, 2, 9], 3) if step % 4 else [1, 1, 1]
            counts = counts if step < steps else [model.max_length, 0, 1]
            chunks = [
                rng.integers(model.vocab_size, size=min(n, model.max_length - len(ids))).tolist()
                for n, ids in zip(counts, rows, strict=True)
            ]
            every = step % 2 == 0
            found = batch.feed_all(chunks) if every else batch.feed(chunks)
            for row, (ids, chunk) in enumerate(zip(rows, chunks, strict=True)):
                ids += chunk
                if chunk:
                    expected = own_logits(module, ids)[-len(chunk) :]
                    assert_close(found[row], expected if every else expected[-1], tolerance)
                if rng.random() < 0.3:
                    del ids[max(0, len(ids) - rng.integers(1, 7)) :]
                    batch.rewind(row, len(ids))
