"""The graph that only CUDA is given, run on the CPU. The dry run shows that CUDA takes it."""

import numpy as np
import pytest
import torch

import engram_deploy as ed
from benchmarks.precision import with_half_stream
from engram_deploy.bundle import Bundle
from engram_deploy.exporters import writer
from engram_deploy.parity.comparison import measured_error
from engram_deploy.parity.exact_graph import open_exact
from tests.exporters.test_precision import evaluate
from tests.null_cuda.kinds import DECODERS, SOURCES, export_adapter_like
from tests.small_models import checkpoint, config, logits_of, random_ids
from tests.tampering import editing_graph


@pytest.mark.parametrize("kind", DECODERS)
def test_export_verifies_it(tmp_path, kind):
    source, options = DECODERS[kind]
    checkpoint(tmp_path / "source", **SOURCES[source] | {"max_seq_len": 32})
    budget = {"max_kl": 1, "min_top1": 0} if "weights" in options else {}
    bundle = ed.export(tmp_path / "source", tmp_path / "b", **options, **budget)
    assert "Parity passed" in bundle.manifest.verification.detail


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fault_in_it_alone_is_found_without_a_gpu(small, tmp_path, precision):
    bundle = ed.export(small.source, tmp_path / "b", precision=precision, verify=False).path
    with editing_graph(bundle, "model.cuda.onnx") as graph:
        joined = next(
            n for n in graph if n.op_type == "Concat" and "feed_forward" in n.inputs[0].name
        )
        gate, up = joined.inputs
        joined.replace_input_with(0, up), joined.replace_input_with(1, gate)
    report = ed.verify(bundle, small.source, backend="cpu")
    assert report.first_divergence.case.startswith("model.cuda.onnx")


def test_with_what_only_adapters_have(tmp_path):
    model, ids = export_adapter_like(tmp_path / "b"), random_ids(1, 40, vocab=1536)
    rounding = open_exact(Bundle.open(tmp_path / "b"), "model.cuda.onnx", None, draw=0)
    with rounding.batch(1) as batch:
        logits = [*batch.feed_all(ids[:, :30])[0], *(batch.feed([[i]])[0] for i in ids[0, 30:])]
    assert measured_error(logits_of(model, ids)[0], np.stack(logits)).typical < 2e-2


@pytest.mark.parametrize("size", [1e-3, 1, 1e4, 3e4])
def test_an_fp16_stream_keeps_its_range_and_its_digits(tmp_path, monkeypatch, size):
    """At the larger sizes, the stream's terms fit fp16 and their sum does not."""
    model = checkpoint(tmp_path / "source", tie_word_embeddings=False)
    with torch.no_grad():
        model.token_emb.weight *= min(size, 1)
        model.token_emb.weight[:, 0] = 2 * size
        for layer in model.layers:
            layer.feed_forward.w2.weight[0] *= size / 2
    options = {"target": "tensorrt", "precision": "fp16", "max_length": 64, "verify": False}
    monkeypatch.setattr(writer, "dialects", with_half_stream)
    settings = config(tie_word_embeddings=False)
    bundle, ids = ed.export(model, tmp_path / "b", config=settings, **options), random_ids(40)
    assert measured_error(logits_of(model, ids[None])[0], evaluate(bundle.path, ids)).typical < 2e-2
