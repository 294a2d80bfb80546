import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import engram_deploy as ed
from engram_deploy.checkpoints import read_checkpoint
from engram_deploy.models.past import Past
from tests.parity import faults
from tests.small_models import config, logits_of, random_ids
from tests.tampering import change_weight, copy_of

IDS = random_ids(2, 60)


def record(path, reference, **changes):
    np.savez(path, **{"input_ids": IDS, "logits": logits_of(reference, IDS)} | changes)
    return path


def test_a_faithful_bundle_passes(exported):
    report = ed.verify(exported.bundle, exported.source, backend="cpu")
    assert report.passed and report.first_divergence is None
    assert 0 < report.max_error < 1e-4 and report.kl < 1e-9 and report.top1_agreement == 1
    names = ["lengths 1 to 22", "long", "chunked", "ragged", "token by token", "32 rows"]
    names += ["model.cuda.onnx: ragged", "model.cuda.onnx: token by token"]
    assert [case.name for case in report.cases] == names
    assert "against our model, built from your config" in str(report)
    assert "the whole context of 320 tokens, and batches of up to 32" in str(report)


@pytest.mark.parametrize("fault", faults.FAULTS)
@pytest.mark.parametrize("reference", ["source", "expected"])
def test_planted_faults_fail(exported, tmp_path, fault, reference):
    bundle = copy_of(exported.bundle, tmp_path)
    fault(bundle)
    against = (
        exported.source if reference == "source" else record(tmp_path / "e.npz", exported.reference)
    )
    report = ed.verify(bundle, backend="cpu", **{reference: against})
    assert not report.passed and report.first_divergence and not report.problems


@pytest.mark.parametrize(
    ("fault", "case", "output", "position"),
    [
        (faults.changed_multiplier, "lengths 1 to 22", "hash_rows", 0),
        (faults.dropped_conv_state, "long", "logits", 256),
        (faults.rope_offset, "lengths 1 to 22", "logits", 16),
    ],
)
def test_the_first_divergence_is_located(small, tmp_path, fault, case, output, position):
    bundle = copy_of(small.bundle, tmp_path)
    fault(bundle)
    first = ed.verify(bundle, small.source).first_divergence
    assert (first.case, first.output, first.position) == (case, output, position)


def test_a_wrong_seed_fails(exported, tmp_path):
    wrong = config({"seed": 1})
    report = ed.verify(exported.bundle, exported.source, config=wrong, backend="cpu")
    assert report.first_divergence.output == "hash_rows" and "seed" in str(report)
    other = record(tmp_path / "e.npz", read_checkpoint(exported.source, wrong).reference())
    assert not ed.verify(exported.bundle, expected=other, backend="cpu").passed


def test_a_slight_but_widespread_error_fails(small, tmp_path):
    bundle = copy_of(small.bundle, tmp_path)
    change_weight(bundle, "norm.weight", lambda weight: weight * 1.0003)
    report = ed.verify(bundle, small.source)
    assert report.max_error < 2e-3 and not report.passed


def test_a_change_to_an_unread_byte_fails_on_its_digest(small, tmp_path):
    weights = copy_of(small.bundle, tmp_path) / "model.onnx.data"
    content = bytearray(weights.read_bytes())
    content[content.index(bytes(512)) + 256] = 1  # in the padding between two tensors
    weights.write_bytes(content)
    report = ed.verify(weights.parent, small.source)
    assert not report.passed and report.problems == ["model.onnx.data does not match its digest."]


@pytest.mark.parametrize(
    ("error", "passes"), [(0, True), (2e-3, True), (1e-2, False), (np.nan, False), (np.inf, False)]
)
def test_one_position_may_meet_the_gate_singularity_but_no_more(small, tmp_path, error, passes):
    logits = logits_of(small.reference, IDS)
    logits[1, 41, 10] += error
    report = ed.verify(
        small.bundle, expected=record(tmp_path / "e.npz", small.reference, logits=logits)
    )
    assert report.passed == passes
    if not passes:
        assert (report.first_divergence.row, report.first_divergence.position) == (1, 41)


def test_recorded_hash_ids_are_compared_exactly(small, tmp_path):
    rows = small.reference.engrams["1"].hash(torch.tensor(IDS), Past()).numpy()
    path = tmp_path / "e.npz"
    assert ed.verify(small.bundle, expected=record(path, small.reference, hash_1=rows)).passed
    rows[0, 7, 5] += 1
    report = ed.verify(small.bundle, expected=record(path, small.reference, hash_1=rows))
    assert (report.first_divergence.output, report.first_divergence.position) == ("hash_rows", 7)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"input_ids": IDS}, "no logits"),
        ({"input_ids": IDS, "logits": np.zeros((2, 11))}, r"shape \[2, 11\]"),
        ({"input_ids": IDS[:, :0], "logits": np.zeros((2, 0, 11))}, "input_ids"),
        ({"input_ids": IDS + 11, "logits": np.zeros((2, 60, 11))}, "0 to 10"),
        ({"input_ids": np.array([{}]), "logits": np.zeros(1)}, "Cannot read"),
    ],
)
def test_bad_recordings(small, tmp_path, arrays, message):
    np.savez(tmp_path / "e.npz", **arrays)
    with pytest.raises(ed.InputError, match=message):
        ed.verify(small.bundle, expected=tmp_path / "e.npz")


def test_polygraphy_run_repeats_a_saved_comparison(exported, tmp_path):
    bundle = copy_of(exported.bundle, tmp_path)
    ed.verify(bundle, exported.source, backend="cpu", save=tmp_path)
    command = [sys.executable, Path(sys.executable).with_name("polygraphy"), "run", "--onnxrt"]
    command += [bundle / "model.onnx", "--providers", "cpu", "--atol", "1e-4", "--rtol", "0"]
    command += ["--load-inputs", tmp_path / "inputs.json"]
    command += ["--load-outputs", tmp_path / "outputs.json"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    faults.rope_offset(bundle)
    assert b"FAILED | Output: 'logits'" in subprocess.run(command, capture_output=True).stdout
