import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import engram_deploy as ed
from benchmarks.precision import expectation
from engram_deploy.bundle import Bundle
from engram_deploy.checkpoints import read_checkpoint
from engram_deploy.exporters import writer
from engram_deploy.models.rescaling import Ranges
from engram_deploy.parity.cases import at_once
from engram_deploy.parity.comparison import judge, measured_error
from engram_deploy.parity.exact_graph import open_exact
from engram_deploy.runtimes.backends.device import gpu_problem
from tests.huggingface_models import save_model
from tests.parity import faults
from tests.small_models import checkpoint, config, logits_of, random_ids, scaled
from tests.tampering import copy_of


@pytest.fixture(scope="module")
def half(tmp_path_factory, small, target):
    path = tmp_path_factory.mktemp("half") / "b"
    return ed.export(small.source, path, target=target, precision="fp16")


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_fp16_passes_and_still_catches_faults(small, half, tmp_path, fault):
    assert half.manifest.verification.status == "passed"
    fault(bundle := copy_of(half.path, tmp_path))
    assert ed.verify(bundle, small.source, backend="cpu").first_divergence


def evaluate(folder, ids):
    """ONNX's reference evaluator rounds after every operator, as ONNX Runtime's CPU does not."""
    decoder, model = Bundle.open(folder).manifest.model, onnx.load(folder / "model.onnx")
    evaluator, logits = ReferenceEvaluator(model), []
    types = {i.name: ir.DataType(i.type.tensor_type.elem_type).numpy() for i in model.graph.input}
    state = {
        s.input: np.zeros(s.shape(1, decoder.capacity), types[s.input]) for s in decoder.states
    }
    padded = np.concatenate([np.zeros(4, np.int64), ids])
    for start in range(0, len(ids), 20):
        feed = {"input_ids": ids[None, start : start + 20], "past_lengths": np.array([start])}
        feed |= {
            "recent_ids": padded[None, start : start + 4],
            "logit_positions": np.arange(20)[None],
        }
        outputs = dict(zip(evaluator.output_names, evaluator.run(None, feed | state), strict=True))
        state = {s.input: outputs[s.output] for s in decoder.states}
        logits.append(outputs["logits"][0])
    return np.concatenate(logits)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "fault", [None, faults.changed_multiplier, faults.dropped_conv_state, faults.rope_offset]
)
def test_tolerances_separate_true_rounding_from_faults(small, tmp_path, precision, fault):
    options = {"target": "tensorrt", "precision": precision, "max_length": 64, "verify": False}
    bundle, ids = ed.export(small.source, tmp_path / "b", **options), random_ids(60)
    if fault:
        fault(bundle.path)
    expected, tolerance = expectation(read_checkpoint(small.source), bundle, ids)
    actual = evaluate(bundle.path, ids)
    result = judge(at_once("", [ids]), {"logits": expected}, {"logits": actual}, tolerance, None)
    assert (result.divergence is None) == (fault is None)


def test_a_hidden_value_of_300_does_not_overflow(tmp_path):
    model = checkpoint(tmp_path / "source")
    with torch.no_grad():
        model.token_emb.weight[:, 0] = 300
        model.engrams["0"].key_proj.weight *= 500
    options = {"target": "tensorrt", "precision": "fp16", "max_length": 64}
    bundle, ids = ed.export(model, tmp_path / "b", config=config(), **options), random_ids(20)
    np.testing.assert_allclose(
        evaluate(bundle.path, ids), logits_of(model, ids[None])[0], rtol=5e-3
    )


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_weights_are_narrow_and_norms_are_fp32(small, target, tmp_path, precision):
    bundle = ed.export(
        small.source, tmp_path / "b", target=target, precision=precision, verify=False
    )
    narrow = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}[precision]
    graph = ir.load(bundle.graph()).graph
    for name, value in graph.initializers.items():
        if not name.startswith(("const_", "cache_window")):
            wide = "norm" in name or "conv" in name
            assert value.const_value.dtype == (ir.DataType.FLOAT if wide else narrow), name


@pytest.mark.parametrize(
    ("factors", "branch"),
    [
        ({"w1": 300, "w3": 300}, "layers.1.feed_forward"),
        ({"wv": 3e4}, "layers.0.attention"),
        ({"emb": 1e3, "value_proj": 1e3}, "engrams.1"),
    ],
)
def test_a_branch_that_would_overflow_is_rescaled_exactly(tmp_path, factors, branch):
    model, ids = scaled(checkpoint(tmp_path / "source"), **factors), random_ids(40)
    options = {"target": "tensorrt", "precision": "fp16", "max_length": 64}
    bundle = ed.export(model, tmp_path / "b", config=config(), **options)
    assert branch in bundle.manifest.model.shifts
    expected = logits_of(model, ids[None])[0]
    assert measured_error(expected, evaluate(bundle.path, ids)).typical < 2e-2
    with open_exact(bundle, "model.cuda.onnx", None, draw=0) as cuda:
        assert measured_error(expected, cuda.logits([ids])[0]).typical < 2e-2


def test_an_overflow_that_no_rescaling_helps_is_named(tmp_path):
    model = scaled(save_model(tmp_path / "source"), gate_proj=5e4)
    with pytest.raises(ed.ExportError, match=r"output of model\.layers\.0\.mlp\.gate_proj.*bf16"):
        ed.export(model, tmp_path / "b", precision="fp16", verify=False)


def test_verify_finds_an_overflow_that_the_cpu_hides(tmp_path, monkeypatch):
    model, ids = scaled(checkpoint(tmp_path / "source"), w1=300, w3=300), random_ids(1, 40)
    monkeypatch.setattr(writer, "activation_ranges", lambda *_: Ranges())  # as 0.2.0 exported
    options = {"config": config(), "target": "tensorrt", "precision": "fp16", "max_length": 64}
    bundle = ed.export(model, tmp_path / "b", verify=False, **options).path
    report = ed.verify(bundle, model, config=config(), backend="cpu")
    assert not report.passed and "layers.0.feed_forward.w2.weight reaches" in str(report)
    np.savez(tmp_path / "e.npz", input_ids=ids, logits=logits_of(model, ids))
    assert "overflows" in ed.verify(bundle, expected=tmp_path / "e.npz", backend="cpu").problems[0]


def test_a_weight_outside_fp16_is_named(tmp_path):
    model = checkpoint(tmp_path / "source")
    model.layers[1].feed_forward.w2.weight.data[3, 4] = -7e4
    with pytest.raises(ed.ExportError, match=r"layers\.1\.feed_forward\.w2\.weight.*bf16"):
        ed.export(model, tmp_path / "b", config=config(), precision="fp16")


@pytest.mark.skipif(gpu_problem() is None, reason="a GPU would verify it")
def test_bf16_is_marked_unverified_without_a_gpu(cli, small, tmp_path):
    result = cli("export", small.source, "-o", tmp_path / "b", "--precision", "bf16")
    assert result.status == 0 and "Unverified" in result.out
    manifest = json.loads((tmp_path / "b/manifest.json").read_text())
    assert manifest["verification"]["status"] == "unverified"
    with pytest.raises(ed.BackendError, match="bf16"):
        ed.load(tmp_path / "b")
