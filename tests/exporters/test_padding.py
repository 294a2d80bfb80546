"""Rows of different lengths in one step of a GPU's graph, which the CPU runs here."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import engram_deploy as ed
from engram_deploy.bundle.manifest import CUDA_GRAPH_FILE, GRAPH_FILE
from engram_deploy.models.backbone import randomize
from engram_deploy.parity.exact_graph import open_exact
from tests.hooked_models import DIM, Direct, Memory, modern_bert, stock_encoder
from tests.small_models import assert_close, random_ids
from tests.traces import traced_once

IDS = torch.tensor([[1, 2]])
EXAMPLE = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
GATE = 3e-3  # what rounding does to a token at which the score of Engram's gate is about 0


class Pooled(nn.Module):
    """The mean of the real tokens, after a non-causal Engram layer."""

    def __init__(self):
        super().__init__()
        self.body = Direct()

    def forward(self, input_ids, attention_mask=None):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return {"logits": self.body(input_ids, mask).sum(1) / mask.sum(1, keepdim=True)}


MODULES = {
    "bert": modern_bert,
    "classifier": lambda: stock_encoder("bert", "SequenceClassification"),
    "pooled": Pooled,
}


def alone(module, ids, mask=None):
    given = {} if mask is None else {"attention_mask": torch.tensor(mask)[None]}
    with torch.no_grad():
        return module.eval()(input_ids=torch.tensor(ids)[None], **given)["logits"][0].numpy()


def assert_close_but_for_the_gate(actual, expected):
    assert_close(actual, expected, GATE)
    assert np.median(np.abs(actual - expected)) < 1e-4


@pytest.mark.parametrize("name", MODULES)
def test_a_padded_row_gets_what_pytorch_gives_it_alone(tmp_path, name, target):
    module = MODULES[name]()
    with traced_once(name):
        bundle = ed.export_module(module, EXAMPLE, tmp_path, target=target, verify=False)
    encoder, longest = bundle.manifest.model, bundle.manifest.options.max_length
    graph = GRAPH_FILE if target == "tensorrt" else CUDA_GRAPH_FILE
    assert set(encoder.takes_lengths) == {graph, CUDA_GRAPH_FILE}
    assert encoder.padded_length == longest and encoder.replays
    model = open_exact(bundle, graph, 1)

    @settings(max_examples=12)
    @given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.sampled_from([1, 8]), st.data())
    def check(lengths, multiple, data):
        width = max(lengths) + -max(lengths) % multiple
        ids = random_ids(len(lengths), width, seed=sum(lengths))
        start = data.draw(st.integers(0, min(lengths) - 1))
        for asked in range(width), range(start, start + 1):
            found = model.padded_outputs(ids, np.array(lengths), asked)["logits"]
            for row, length in enumerate(lengths):
                expected = alone(module, ids[row, :length])
                if expected.ndim == 2:
                    expected = expected[asked.start : asked.stop]
                assert_close_but_for_the_gate(found[row][: len(expected)], expected)

    check()


def test_lengths_hold_together_with_any_mask_and_may_be_left_out(tmp_path):
    module, lengths = modern_bert(), np.array([24, 9, 17], np.int32)
    with traced_once("bert"):
        ed.export_module(module, EXAMPLE, tmp_path, target="tensorrt", verify=False)
    ids, mask = random_ids(3, 24), (random_ids(3, 24, seed=1) > 2).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask}
    for graph, others, ends in [
        (GRAPH_FILE, {}, [24] * 3),
        (GRAPH_FILE, {"row_lengths": lengths}, lengths),
        (CUDA_GRAPH_FILE, {"row_lengths": lengths, "unmasked": lengths[:0]}, lengths),
    ]:
        session = ort.InferenceSession(tmp_path / graph, providers=["CPUExecutionProvider"])
        (found,) = session.run(["logits"], inputs | others)
        for row, end in enumerate(ends):
            expected = alone(module, ids[row, :end], mask[row, :end])
            assert_close_but_for_the_gate(found[row, :end], expected)


def own_conv(h):
    return F.conv1d(h.mT, torch.ones(DIM, 1, 3), padding=1, groups=DIM).mT


class CountsRareId(nn.Module):
    """No plain draw from so large a vocabulary would hold the id."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(50_000, 2)
        randomize(self)

    def forward(self, ids):
        return self.tokens(ids) + (ids == 31_416).sum(1)[:, None, None] / ids.shape[1]


UNSAFE = {
    "mean": lambda: Direct(lambda h: h.mean(1)),
    "maximum": lambda: Direct(lambda h: h.amax(1)),
    "last token": lambda: Direct(lambda h: h[:, -1]),
    "own conv": lambda: Direct(own_conv),
    "scaled places": lambda: Direct(lambda h: h + torch.arange(h.shape[1])[:, None] / h.shape[1]),
    "pairs": lambda: Direct(lambda h: h @ h.mT),
    "rare id": CountsRareId,
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_module_that_would_see_its_padding_is_never_padded(tmp_path, name):
    encoder = ed.export_module(UNSAFE[name](), IDS, tmp_path, verify=False).manifest.model
    assert encoder.padded_length == 0
    if name in ("mean", "maximum"):  # over this axis, they need cuDNN
        assert not encoder.replays


def test_a_causal_module_needs_no_lengths_to_be_padded(tmp_path):
    module = Direct(memory=Memory(causal=True))
    bundle = ed.export_module(module, IDS, tmp_path, target="tensorrt", verify=False)
    assert bundle.manifest.model.takes_lengths == ()
    assert bundle.manifest.model.padded_length == 50
