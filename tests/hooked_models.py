"""Models as users build them: their own backbone, with a layer shaped like upstream's hooked in."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from engram_deploy.models.backbone import randomize

DIM, VOCABULARY = 32, 11


class Hasher:
    """Keeps its multipliers from first use on. They follow no recipe that the product knows."""

    def __init__(self, cfg):
        self.cfg, self.cache = cfg, {}

    def _to(self, device):
        if device not in self.cache:
            generator = torch.Generator().manual_seed(self.cfg.seed)
            multipliers = [torch.randint(1 << 62, (2, n), generator=generator) for n in (2, 4)]
            self.cache[device] = multipliers, [torch.tensor([53, 59]), torch.tensor([101, 103])]
        return self.cache[device]

    def hash(self, ids):
        padded, heads = F.pad(ids.long(), (3, 0), value=self.cfg.pad_id), []
        for multipliers, primes in zip(*self._to(ids.device), strict=True):
            mix = 0
            for age, column in enumerate(multipliers.T):
                mix = mix ^ (padded[:, 3 - age : 3 - age + ids.shape[1], None] * column)
            heads.append(mix % primes)
        return torch.cat(heads, dim=-1)


class Memory(nn.Module):
    def __init__(self, seed=0, causal=False, mlp=False):
        super().__init__()
        self.cfg = SimpleNamespace(seed=seed, pad_id=3, conv_causal=causal, kernel_size=4)
        self.cfg.gate_temp = 0.5 if mlp else 1.0
        self.hasher, self.embedding, self.dilation = Hasher(self.cfg), nn.Module(), 3
        self.embedding.emb = nn.Embedding(316, 4)
        self.embedding.register_buffer("offsets", torch.tensor([0, 53, 112, 213]))
        self.key_proj, self.value_proj = nn.Linear(16, DIM, False), nn.Linear(16, DIM, False)
        self.norm_q, self.norm_k = nn.RMSNorm(DIM), nn.RMSNorm(DIM)
        self.conv = None if mlp else nn.Conv1d(DIM, DIM, 4, dilation=3, groups=DIM, bias=False)
        inner = [nn.Linear(4 * DIM, 2 * DIM, False), nn.GELU(), nn.Linear(2 * DIM, DIM, False)]
        self.fusion_mlp = nn.Sequential(*inner) if mlp else None

    def forward(self, hidden_states, input_ids):
        rows = self.embedding.emb(self.hasher.hash(input_ids) + self.embedding.offsets).flatten(2)
        score = (self.norm_q(hidden_states) * self.norm_k(self.key_proj(rows))).sum(-1) / DIM**0.5
        gate = (score.sign() * score.abs().clamp(min=1e-6).sqrt() / self.cfg.gate_temp).sigmoid()
        values = gate[..., None] * self.value_proj(rows)
        if self.conv is None:
            taps = F.pad(values, (0, 0, 9, 0)).unfold(1, 10, 1)[..., ::3]
            return values + self.fusion_mlp(taps.mT.flatten(2))
        return values + self.conv(F.pad(values.mT, (9, 0) if self.cfg.conv_causal else (4, 5))).mT


def modern_bert(layers=2, context=700):
    """A masked LM with non-causal layers, hooked in from outside as a training script would."""
    import transformers  # here, so that the GPU tests can use this file without it

    special = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(
        vocab_size=VOCABULARY,
        hidden_size=DIM,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=2,
        local_attention=8,
        max_position_embeddings=context,
        **special,
    )
    model = transformers.AutoModelForMaskedLM.from_config(config)
    hook_in_memories(model)
    randomize(model)
    return model


def stock_encoder(kind, head="MaskedLM", **fields):
    """One layer of a family in transformers, with no Engram."""
    import transformers

    sizes = {"hidden_size": DIM, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        num_hidden_layers=1,
        max_position_embeddings=96,
        **sizes,
        **fields,
    )
    randomize(model := getattr(transformers, f"AutoModelFor{head}").from_config(config))
    return model


def hook_in_memories(model):
    model.memories = nn.ModuleList([Memory(seed=1), Memory(seed=2)])
    model.shared = shared = {}
    model.register_forward_pre_hook(
        lambda _, args, kwargs: shared.update(ids=kwargs["input_ids"]), with_kwargs=True
    )
    for block, memory in zip(model.model.layers, model.memories, strict=False):
        block.register_forward_pre_hook(
            lambda _, args, memory=memory: (args[0] + memory(args[0], shared["ids"]), *args[1:])
        )


class Direct(nn.Module):
    """Calls its layer itself. `finish` turns the hidden states into its result."""

    def __init__(self, finish=lambda h: h, memory=None):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, DIM), nn.Embedding(50, DIM)
        self.memory, self.dropout, self.finish = memory or Memory(), nn.Dropout(0.5), finish
        self.register_buffer("calls", torch.zeros(()))
        randomize(self)

    def forward(self, ids, weights=None, ignored=None):
        self.calls += 1
        self.last_ids = ids
        h = self.dropout(self.tokens(ids) + self.places(torch.arange(ids.shape[1])))
        h = h + self.memory(h, ids)
        return self.finish(h if weights is None else h * weights[..., None])
