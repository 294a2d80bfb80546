"""The error of each precision, in the terms in which `verify` sets its tolerances."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator

import engram_deploy as ed
from benchmarks.models import checkpoint
from benchmarks.run import SMOL, Run
from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import GRAPH_FILE, Decoder, ExportOptions
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.checkpoints import Checkpoint, read_checkpoint
from engram_deploy.exporters import writer
from engram_deploy.exporters.lowering.dialects import Dialect, dialects
from engram_deploy.parity.comparison import measured_error
from engram_deploy.parity.noise import rounding_activations
from engram_deploy.parity.replay import graph_inputs
from engram_deploy.parity.stored_model import StoredModel
from engram_deploy.parity.tolerances import Tolerance, tolerance_for

_LENGTH = 256


def precision(run: Run) -> None:
    rows = []
    sources: list[Path | str] = [checkpoint("music", run.work), checkpoint("dna", run.work), SMOL]
    for source in sources:
        read = read_checkpoint(source)
        ids = np.random.default_rng(0).integers(read.spec.vocab_size, size=_LENGTH)
        runs = {
            f"{kind}, `cpu`": (
                run.bundle(source, precision=kind),
                run.load(source, precision=kind).logits([ids])[0],
            )
            for kind in ("fp32", "fp16")
        }
        for kind in "fp16", "bf16":
            bundle = run.bundle(source, target="tensorrt", precision=kind, max_length=_LENGTH)
            runs[f"{kind}, evaluator"] = bundle, _evaluated(bundle, ids)
        with mock.patch.object(writer, "dialects", with_half_stream):
            options: dict[str, Any] = {"precision": "fp16", "max_length": _LENGTH, "verify": False}
            bundle = ed.export(source, run.work / "half-stream", target="tensorrt", **options)
        runs["fp16 stream, evaluator"] = bundle, _evaluated(bundle, ids)
        for name, (bundle, logits) in runs.items():
            expected, allowed = expectation(read, bundle, ids, narrow_norms="stream" in name)
            bounds = measured_error(expected, logits), allowed
            rows.append(
                (Path(source).name, name, *(f"{b.typical:.1e} / {b.worst:.1e}" for b in bounds))
            )
    title = f"On {_LENGTH} random ids, the error of 90% of positions and of the worst:"
    run.table(title, ["Model", "Run", "Measured", "Allowed"], rows)


def expectation(
    source: Checkpoint, bundle: Bundle, ids: np.ndarray, narrow_norms: bool = False
) -> tuple[np.ndarray, Tolerance]:
    """The logits and the tolerance that `verify` would hold a backend to, for this one row."""
    decoder, kind = bundle.manifest.model, bundle.manifest.options.precision
    assert isinstance(decoder, Decoder)
    model, batch = (
        StoredModel(source, bundle, decoder).rounded(narrow_norms),
        torch.tensor(ids[None]),
    )
    expected = model(batch)[0].numpy()
    with rounding_activations(model, kind, 0, stream=kind == "fp16"):
        return expected, tolerance_for([measured_error(expected, model(batch)[0].numpy())])


def with_half_stream(options: ExportOptions) -> dict[str, Dialect]:
    """CUDA's fp16 residual stream, in the standard operators that the evaluator can run."""
    return {GRAPH_FILE: replace(dialects(options)[GRAPH_FILE], half_stream=True)}


def _evaluated(bundle: Bundle, ids: np.ndarray) -> np.ndarray:
    """ONNX's reference evaluator has bf16, and rounds after every operator."""
    decoder = bundle.manifest.model
    assert isinstance(decoder, Decoder)
    model = onnx.load(bundle.graph())
    for node in model.graph.node:
        if node.op_type == "Attention":  # or NumPy adds up the softmax in bf16, term by term
            wide = onnx.helper.make_attribute("softmax_precision", onnx.TensorProto.FLOAT)
            node.attribute.append(wide)
    (logits,) = ReferenceEvaluator(model).run([LOGITS], graph_inputs(decoder, ids))
    return np.asarray(logits)[0]
