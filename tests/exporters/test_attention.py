"""Attention written in the many ways in which people write it, all in one traced module."""

import math
import warnings

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import engram_deploy as ed
from engram_deploy.models.backbone import randomize
from tests.hooked_models import VOCABULARY
from tests.small_models import assert_close
from tests.traces import traced_once

HEADS, SIZE, CONTEXT = 2, 6, 140
LOWEST = torch.finfo(torch.float32).min
sdpa = F.scaled_dot_product_attention


def by_hand(q, k, v, hide):
    return hide(q @ k.transpose(-1, -2) / math.sqrt(SIZE)).softmax(-1) @ v


def rotated(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def recognised(q, k, v, ids, real):
    """`real` is `[B, T]`, and false for padding."""
    i = torch.arange(ids.shape[1])
    keys, distance = real[:, None, None], i[None] - i[:, None]
    ones = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool)
    inverted = 1 - keys.expand(-1, 1, ids.shape[1], -1).float()
    old_style = inverted.masked_fill(inverted.bool(), LOWEST)
    angles = i[:, None] * torch.tensor([1, 0.1, 0.01])
    angles = torch.cat([angles, angles], -1)
    unpaired = i[:, None] * torch.linspace(0, 1, SIZE)
    return {
        "full": sdpa(q, k, v, scale=0.7),
        "shared keys": sdpa(q, k[:, :1], v[:, :1], enable_gqa=True),
        "narrow values": sdpa(q, k, v[..., :4], keys),
        "rotary": sdpa(rotated(q, angles), rotated(k, angles), v),
        "unpaired angles": sdpa(rotated(q, unpaired), rotated(k, unpaired), v),
        "padding by id": sdpa(q, k, v, (ids != 0)[:, None, None]),
        "both sides padded": sdpa(q, k, v, keys & real[:, None, :, None]),
        "added": by_hand(q, k, v, lambda s: s + (1.0 - keys.float()) * LOWEST),
        "filled": by_hand(q, k, v, lambda s: s.masked_fill(keys == 0, -1e9)),
        "window": sdpa(q, k, v, (distance.abs() <= 5) & keys),
        "uneven window": sdpa(q, k, v, (distance > -3) & (distance < 41)),
        "hidden beyond": by_hand(q, k, v, lambda s: s.masked_fill(distance.abs() > 2, -math.inf)),
        "triangles": sdpa(q, k, v, ones.triu(-7) & ~ones.triu(2)),
        "itself alone": sdpa(q, k, v, (distance.abs() < 1) & keys),
        "lowest window": sdpa(q, k, v, old_style.masked_fill(~(distance.abs() <= 3), LOWEST)),
    }


def unknown(q, k, v, ids, real):
    i = torch.arange(ids.shape[1])
    distance = i[None] - i[:, None]
    return {
        "causal": sdpa(q, k, v, is_causal=True),
        "a global token": sdpa(q, k, v, (distance.abs() <= 2) | (ids == 10)[:, None, None]),
        "dilated": sdpa(q, k, v, (distance.abs() <= 8) & (distance % 2 == 0)),
        "documents": sdpa(q, k, v, ((ids[:, :, None] > 4) == (ids[:, None] > 4))[:, None]),
        "slopes": sdpa(q, k, v, -0.3 * distance.abs().float()),
        "half a window": sdpa(q, k, v, (2 * distance).abs() <= 7),
    }


class Forms(nn.Module):
    def __init__(self, forms):
        super().__init__()
        self.forms, self.tokens = forms, nn.Embedding(VOCABULARY, HEADS * SIZE)
        self.qkv = nn.Linear(HEADS * SIZE, 3 * HEADS * SIZE)
        self.stock = nn.MultiheadAttention(HEADS * SIZE, HEADS, batch_first=True)
        randomize(self)

    def forward(self, input_ids, attention_mask):
        x, real = 3 * self.tokens(input_ids), attention_mask.bool()
        q, k, v = (p.unflatten(2, (HEADS, SIZE)).transpose(1, 2) for p in self.qkv(x).chunk(3, 2))
        mixed = self.forms(q, k, v, input_ids, real)
        outputs = {name: values.transpose(1, 2).flatten(2) for name, values in mixed.items()}
        if self.forms is recognised:
            outputs["stock"] = self.stock(x, x, x, ~real, need_weights=False)[0]
        return outputs


def export(module, folder, **options):
    ids = torch.ones(1, 4, dtype=torch.int64)
    return ed.export_module(module, (ids, ids.clone()), folder, max_length=CONTEXT, **options)


def assert_equals_module(model, module, rows, length, seed):
    """At padding too, which an Engram conv would carry into real tokens."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(VOCABULARY, size=(rows, length))
    start, stop = np.sort(rng.integers(length + 1, size=(2, rows, 1)), axis=0)
    mask = (np.arange(length) >= start) & (np.arange(length) <= stop) | (seed % 3 == 0)
    with torch.no_grad():
        expected = module.train(False)(torch.tensor(ids), torch.tensor(mask))
    asked = range(int(start[0, 0]) % length, min(length, int(stop[0, 0]) + 1))
    whole, part = (model.outputs_at(p, ids, attention_mask=mask) for p in (None, asked))
    for name, values in expected.items():
        known = values.isfinite().numpy()  # PyTorch's own layer gives NaN for a row of padding
        values = np.where(known, values.numpy(), whole[name])
        np.testing.assert_allclose(whole[name], values, atol=2e-5, err_msg=name)
        assert_close(part[name], values[:, asked])


def test_each_usual_form_is_recognised_and_equals_pytorch(tmp_path, target):
    module = Forms(recognised)
    with warnings.catch_warnings(action="error", category=UserWarning), traced_once("usual forms"):
        bundle = export(module, tmp_path, target=target)
    for name in "model.onnx", "model.cuda.onnx":
        assert "Softmax" not in {n.op_type for n in ir.load(tmp_path / name).graph.all_nodes()}
    model = ed.load(bundle.path, "cpu", threads=1)

    @settings(max_examples=30)
    @given(st.integers(1, 3), st.integers(1, CONTEXT), st.integers(0, 99))
    def check(rows, length, seed):
        assert_equals_module(model, module, rows, length, seed)

    check()


def test_any_other_mask_keeps_the_plain_form_and_says_so(tmp_path):
    module = Forms(unknown)
    with pytest.warns(UserWarning, match="6 attention layers"):
        model = ed.load(export(module, tmp_path).path, "cpu", threads=1)
    assert_equals_module(model, module, 2, 77, seed=0)
    for positions in range(0), range(3, 78), range(0, 9, 2), [1]:
        with pytest.raises(ed.InputError, match="positions"):
            model.outputs_at(positions, np.ones((1, 77), int), attention_mask=np.ones((1, 77)))
