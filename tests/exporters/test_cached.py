"""Decoders that are traced from a plain forward, and given a cache."""

import math
import operator
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import engram_deploy as ed
from tests.conftest import ALPHABET, TARGETS
from tests.decoder_models import (
    CONTEXT,
    ELEVEN,
    IDS,
    Block,
    Decoder,
    Step,
    assert_decodes_like,
    by_hand,
    distances,
    fused,
    nano,
    own_logits,
    with_cap,
)
from tests.genomics.genomes import write_fasta
from tests.hooked_models import DIM, Direct, Memory
from tests.small_models import assert_close
from tests.tampering import change_weight
from tests.traces import traced_once

export = partial(ed.export_module, cache=True, verify=False)


def attention_of(bundle):
    graph = ir.load(bundle.path / "model.onnx").graph
    assert not [node for node in graph if node.op_type == "Softmax"]
    nodes = [node.attributes for node in graph if node.op_type == "GroupQueryAttention"]
    return [{name: attribute.value for name, attribute in found.items()} for found in nodes]


@pytest.mark.parametrize("name", ELEVEN)
def test_a_family_equals_its_own_forward(tmp_path, name):
    module = ELEVEN[name]()
    for seed, target in enumerate(TARGETS):
        with traced_once(name):
            bundle = export(module, IDS, tmp_path / target, target=target)
        with ed.load(bundle.path, "cpu") as model:
            assert model.max_length == CONTEXT and len(model.spec.engram.layers) == 2
            assert_decodes_like(model, module, seed)
            if target == "onnxruntime":
                layers = attention_of(model.bundle)
    windows = {"gemma3_text": [7, None], "mistral": [5, 5]}.get(name, [None, None])
    assert [layer.get("local_window_size") for layer in layers] == windows
    is_grouped = name not in ("nano", "gpt2", "gpt_neox", "opt")
    assert (layers[0]["kv_num_heads"], layers[0]["do_rotary"]) == (2 - is_grouped, is_grouped)


def _added(q, k, v):
    mask = torch.full((q.shape[2], q.shape[2]), -1e9).triu(1)
    scores = (q @ k.mT + mask) / 3
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1) @ v


def _banded(q, k, v):
    band = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(-3)
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, 2:], band, enable_gqa=True)


def _windowed_when_long(q, k, v):
    if q.shape[2] <= 30:
        return fused(q, k, v)
    return by_hand(q, k, v, (distances(q) < 0) | (distances(q) >= 30))


def _merged(q, k, v):
    scores, seen = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT), (distances(q) >= 0).float()
    return torch.bmm((scores * seen - 1e10 * (1 - seen)).softmax(-1), v.flatten(0, 1)).view(q.shape)


def _complex(q, k, v):
    angles = torch.arange(q.shape[2])[:, None] * 0.5 ** torch.arange(q.shape[3] // 2)
    turns = torch.polar(torch.ones_like(angles), angles)[None]
    q, k = (torch.view_as_complex(x.unflatten(3, (-1, 2))) * turns for x in (q, k))
    return fused(torch.view_as_real(q).flatten(3), torch.view_as_real(k).flatten(3), v)


def _one_head(h):
    return h + by_hand(h[..., :6], h[..., 6:12], h)


def _tokens_first(h, layer):
    x, mask = h.transpose(0, 1), distances(h) < 0
    return h + layer(x, x, x, attn_mask=mask)[0].transpose(0, 1)


def _stock(h, layer):
    return layer(h, nn.Transformer.generate_square_subsequent_mask(h.shape[1]))


def _token_wise(h, conv):
    mixed = torch.zeros_like(h).scatter(2, *h.topk(3)[::-1])
    mixed[..., 1::2] = h[..., ::2] / h.std(-1, keepdim=True)
    mixed[:, :, 4] = 1
    return conv(mixed.mT).mT


def test_attention_in_the_forms_that_people_write(tmp_path):
    forms = _added, _banded, _windowed_when_long, with_cap, _merged, _complex
    module = Decoder(
        *(Block(form, 4 if form is _banded else 2, feed_forward=False) for form in forms),
        _one_head,
        Step(_tokens_first, layer=nn.MultiheadAttention(DIM, 2)),
        Step(
            _stock,
            layer=nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=True), 1),
        ),
        Step(_token_wise, conv=nn.Conv1d(DIM, DIM, 1)),
        last=lambda h: h[:, -1],
    )
    # Verification also runs the graph for CUDA, whose attention is in standard operators.
    bundle = export(module, torch.ones(1, 33, dtype=torch.long), tmp_path / "b", verify=True)
    assert_decodes_like(ed.load(bundle.path, "cpu"), module)
    layers = attention_of(bundle)
    assert [layer.get("local_window_size") for layer in layers[:4]] == [None, 4, 30, None]
    assert (len(layers), layers[1]["kv_num_heads"], layers[3]["softcap"]) == (9, 2, 2)


def test_a_long_context_never_takes_its_square(tmp_path):
    """One mask of this context would be 69 GB of booleans."""

    def attend(q, k, v):
        ones = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool)
        return by_hand(q, k, v, ones.triu(1) | (distances(q) >= 100_000))

    module = Decoder(Block(attend), Block(fused), context=1 << 18)
    bundle = export(module, IDS, tmp_path / "b")
    assert [layer.get("local_window_size") for layer in attention_of(bundle)] == [100_000, None]
    assert bundle.size < 1.1 * module.places.weight.nbytes


def _attending(attend):
    return Block(attend, feed_forward=False)


def _branching(q, k, v):
    return fused(q * (1.5 if q.shape[2] > 24 else 1), k, v)


def _looping(h):
    states = [h[:, 0]]
    for index in range(1, h.shape[1]):
        states.append(0.5 * states[-1] + h[:, index])
    return torch.stack(states, 1)


REFUSED = {
    r"conv1d \(Conv\) in blocks\.0\.parts\.mix": Step(
        lambda h, mix: mix(F.pad(h.mT, (2, 0))).mT, mix=nn.Conv1d(DIM, DIM, 3)
    ),
    r"(?i)gru": Step(lambda h, mix: mix(h)[0], mix=nn.GRU(DIM, DIM, batch_first=True)),
    "recurrence": _looping,
    r"mean \(ReduceMean\) in blocks\.0 mixes": lambda h: h - h.mean(1, keepdim=True),
    "mean .* mixes": lambda h: h - h.mean(0),
    "cumsum in": lambda h: h.cumsum(1),
    "softmax in": lambda h: h.softmax(1),
    "flip": lambda h: h.flip(1),
    "pad": lambda h: F.pad(h, (0, 0, 1, -1)),
    "(view|reshape).* mixes": lambda h: h.reshape(h.shape[0], DIM, -1).mT,
    "pairs of positions outside attention": lambda h: (distances(h) >= 0).float() @ h,
    "expand.* mixes": lambda h: h[..., None].expand(-1, -1, -1, (h.shape[1] + 9) // 2).sum(3),
    "einsum": lambda h: torch.einsum("btd,bsd->btd", h, h),
    "in blocks.0 gives a scale .* depends on the length": lambda h: h / h.shape[1],
    "gives .* depends on the length": lambda h: h + torch.arange(h.shape[1]).flip(0)[:, None],
    "scale that depends on the length": lambda h: h * math.log(h.shape[1] + 1),
    "a branch or a scale that depends on the length": _attending(_branching),
    "attention whose scale depends on the length": _attending(
        lambda q, k, v: (q @ k.mT / q.shape[2]).masked_fill(distances(q) < 0, -1e9).softmax(-1) @ v
    ),
    "no mask": _attending(F.scaled_dot_product_attention),
    "sees later tokens": _attending(lambda q, k, v: by_hand(q, k, v, distances(q) < -1)),
    "more than one sliding window": _attending(
        lambda q, k, v: by_hand(q, k, v, (distances(q) < 0) | (distances(q) == 50))
    ),
    "ALiBi": _attending(
        lambda q, k, v: F.scaled_dot_product_attention(
            q, k, v, torch.where(distances(q) < 0, -torch.inf, -0.01 * distances(q))
        )
    ),
    "depends on the ids": _attending(
        lambda q, k, v: by_hand(q, k, v, (distances(q) < 0) | (k[..., None, :, 0] > 99))
    ),
}


@pytest.mark.parametrize("message", REFUSED, ids=range(len(REFUSED)))
def test_what_mixes_positions_is_refused_by_name(tmp_path, message):
    with pytest.raises(ed.ExportError, match=message):
        export(Decoder(REFUSED[message]), IDS, tmp_path / "b")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "example", "options", "message"),
    [
        (Direct(), IDS, {}, "conv of memory is not causal"),
        (Direct(memory=Memory(causal=True)), (IDS, IDS / 9), {}, "needs weights too"),
        (Direct(lambda h: h[:, -1]), (IDS, IDS / 9), {}, "needs weights too"),
        (Decoder(last=lambda h: h.mean(1)), IDS, {}, "those of every position"),
        (Decoder(), IDS, {"mask_id": 4}, "for encoders"),
        (Decoder(), IDS, {}, "nothing to cache"),
        (Decoder(_attending(fused)), IDS, {"max_length": 65}, "max_length is 65"),
    ],
    ids=range(7),
)
def test_what_is_no_decoder_is_refused(tmp_path, module, example, options, message):
    with pytest.raises(ed.ExportError, match=message):
        export(module, example, tmp_path / "b", **options)


def test_a_cache_of_the_module_is_never_used(tmp_path):
    class Caching(Decoder):
        def forward(self, idx, targets=None, attention_mask=None, use_cache=True):
            return super().forward(idx * attention_mask, targets)[0] + use_cache

    module = Caching(_attending(fused))
    example = {"idx": IDS, "targets": IDS, "attention_mask": IDS > 5, "use_cache": True}
    model = ed.load(export(module, example, tmp_path / "b", verify=True).path, "cpu")
    assert_close(model.logits(IDS), module(IDS, None, 1, False).detach())


@pytest.mark.parametrize("is_stale", [operator.ne, operator.gt])
def test_angles_that_the_module_keeps_between_calls(tmp_path, is_stale):
    def add_angles(h):
        if is_stale(h.shape[1], len(module.angles)):
            module.angles = torch.arange(h.shape[1])[:, None].sin()
        return h + module.angles[: h.shape[1]]

    module = Decoder(add_angles, _attending(fused))
    module.angles = torch.arange(30)[:, None].sin()
    with ed.load(export(module, IDS, tmp_path / "b").path, "cpu") as model:
        assert model.max_length == CONTEXT and len(module.angles) == 30
        assert_decodes_like(model, module)


def test_it_is_an_ordinary_decoder(cli, tmp_path):
    module, path = nano(), tmp_path / "b"
    with traced_once("nano"):
        export(module, IDS, path, alphabet=ALPHABET, verify=True)
    expected = [5, 6, 7]
    while len(expected) < 40:
        expected.append(int(own_logits(module, expected)[-1].argmax()))
    with ed.load(path, "cpu") as model:
        for speculate in True, False:
            rows = model.generate([expected[:3], expected[:9]], 31, speculate=speculate)
            assert rows == [expected[3:34], expected[9:]]
        fasta = write_fasta(tmp_path / "g.fa", {"one": "GATTACA" * 5})
        ids = model.encode("GATTACA" * 5)
    hidden = []
    module.norm.register_forward_hook(lambda *call: hidden.append(call[-1][0]))
    own_logits(module, ids)
    assert cli("embed", path, fasta, "-o", tmp_path / "e.npz").status == 0
    assert_close(np.load(tmp_path / "e.npz")["embeddings"][0], hidden[0].mean(0))
    assert "traced from Decoder, 2 attention layers" in cli("inspect", path).out
    for command in ("score", path, fasta), ("bench", path, "--rounds", 1):
        assert cli(*command).status == 0
    name = next(n for n in ir.load(path / "model.onnx").graph.initializers if "positions" in n)
    change_weight(path, name, lambda table: np.concatenate([table[:-1], table[-2:-1]]))
    assert ed.verify(path, module, backend="cpu").first_divergence.position == CONTEXT - 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nano", {"weights": "int4", "tables": "int8", "tables_on": "host"}),
        ("upstream", {"precision": "fp16", "weights": "int8", "tables": "int4"}),
        ("nano", {"target": "tensorrt", "precision": "bf16", "hash": "plugin"}),
    ],
    ids=range(3),
)
def test_options_round_what_verification_expects(tmp_path, name, options):
    module = ELEVEN[name]()
    with traced_once(name):
        bundle = export(module, IDS, tmp_path / "b", verify=True, max_kl=10, min_top1=0, **options)
    assert "Parity passed" in bundle.manifest.verification.detail
    weights = ir.load(bundle.path / "model.onnx").graph.initializers
    matrices = [x for name, x in weights.items() if "qkv.weight" in name or "wq.weight" in name]
    assert min(matrix.dtype.bitwidth for matrix in matrices) == (8 if "weights" in options else 16)
