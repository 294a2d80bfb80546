"""What "Parity passed" promises: no fault passes, and no right export is refused."""

import copy
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

import engram_deploy as ed
from engram_deploy.checkpoints import read_checkpoint, spec_from_config
from engram_deploy.errors import OutOfMemoryError
from engram_deploy.models.backbone import Transformer
from engram_deploy.parity.cost import context_gain
from engram_deploy.parity.pytorch import ModelReference
from engram_deploy.parity.scrambled_hash import check_hash, is_beyond_chance
from engram_deploy.runtimes.backends.cpu import CpuBackend
from tests.huggingface_models import save_model
from tests.parity import faults
from tests.small_models import checkpoint, config, logits_of, random_ids, scaled
from tests.tampering import change_weight

ANY_COST = {"max_kl": 1e9, "min_top1": 0}
ROUNDINGS = [
    {"precision": "fp16"},
    {"precision": "bf16"},
    {"weights": "int8"},
    {"weights": "int4", "precision": "fp16", "tables": "int8"},
    {"weights": "int8", "precision": "bf16", "tables": "fp16", "tables_on": "host"},
]


def label(options):
    return "-".join(options.values()) or "fp32"


@pytest.mark.parametrize("options", ROUNDINGS, ids=label)
def test_rounding_hides_no_fault(small, target, tmp_path, options):
    """The bundle passes, and then fails with one matrix 1% too large."""
    bundle = ed.export(
        small.source, tmp_path / "b", target=target, max_length=32, **options, **ANY_COST
    )
    names = ir.load(bundle.graph()).graph.initializers
    name = max(n for n in names if n.startswith("layers.1.feed_forward.w2"))  # or its scales
    change_weight(bundle.path, name, lambda weight: weight.astype(np.float32) * 1.01)
    report = ed.verify(bundle.path, small.source, backend="cpu")
    assert not report.passed and report.first_divergence.output == "logits"


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_faults_in_bf16_are_found_without_a_gpu(small, tmp_path, fault):
    bundle = ed.export(small.source, tmp_path / "b", precision="bf16", verify=False).path
    fault(bundle)
    assert ed.verify(bundle, small.source, backend="cpu", check_length=48).first_divergence


def with_outliers(model):
    model.token_emb.weight.data[:, 3] *= 30
    for layer in model.layers:
        layer.feed_forward.w2.weight.data[3] *= 30
        layer.norm1.weight.data[5] *= 10
    return model


HARD = {
    "large logits": lambda model: scaled(model, norm=30),
    "peaked attention": lambda model: scaled(model, wq=3, wk=3),
    "outlier channels": with_outliers,
}


@pytest.mark.parametrize("options", [{}, *ROUNDINGS[:3]], ids=label)
@pytest.mark.parametrize("kind", HARD)
def test_right_exports_of_hard_models_pass(tmp_path, kind, options):
    model = HARD[kind](checkpoint(tmp_path / "source"))
    bundle = ed.export(model, tmp_path / "b", config=config(), max_length=64, **options)
    assert "Parity passed" in bundle.manifest.verification.detail


def test_the_fp32_tolerance_follows_a_model_that_magnifies_rounding(tmp_path):
    settings = {"dim": 64, "n_layers": 4, "vocab_size": 300}
    model = scaled(checkpoint(tmp_path / "source", **settings), wq=8, wk=8)
    bundle = ed.export(model, tmp_path / "b", config=config(**settings), verify=False).path
    report = ed.verify(bundle, model, config=config(**settings), backend="cpu")
    assert report.passed and report.tolerance.typical > 1e-4
    change_weight(bundle, "norm.weight", lambda weight: weight * 1.01)
    assert not ed.verify(bundle, model, config=config(**settings), backend="cpu").passed


@pytest.mark.parametrize("fault", [None, faults.rope_offset])
def test_a_recording_of_a_peaked_model_in_fp16(tmp_path, fault):
    model, ids = scaled(checkpoint(tmp_path / "source"), wq=3, wk=3), random_ids(2, 60)
    options = {"config": config(), "precision": "fp16", "verify": False}
    bundle = ed.export(model, tmp_path / "b", **options).path
    np.savez(tmp_path / "e.npz", input_ids=ids, logits=logits_of(model, ids))
    if fault:
        fault(bundle)
    report = ed.verify(bundle, expected=tmp_path / "e.npz", backend="cpu")
    assert report.passed == (fault is None) and "against your recording" in str(report)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_module_is_what_is_run(small, tmp_path, dtype):
    module = copy.deepcopy(small.reference).to(dtype)
    bundle = ed.export(module, tmp_path / "b", config=config(), max_length=48)
    assert "against your module, run in fp32" in bundle.manifest.verification.detail
    for wrong in config({"seed": 1}), config({"gate_temp": 1.05}), config(rope_theta=9e3):
        with pytest.raises(ed.ParityError):
            ed.export(module, tmp_path / "b", config=wrong, max_length=48)
    assert {weight.dtype for weight in module.parameters()} == {dtype}
    assert module.output.weight is module.token_emb.weight


def test_rotary_frequencies_that_were_rounded_with_the_module(tmp_path):
    module = save_model(tmp_path / "source", head_dim=16).to(torch.bfloat16)
    assert module.model.rotary_emb.inv_freq.dtype == torch.bfloat16
    assert ed.export(module, tmp_path / "b").manifest.verification.status == "passed"
    module.model.rotary_emb.inv_freq *= 1.05
    assert not ed.verify(tmp_path / "b", module, backend="cpu").passed


def test_a_module_that_runs_only_in_its_own_type(small, tmp_path):
    class HalfOnly(Transformer):
        def forward(self, ids):
            assert self.norm.weight.dtype == torch.float16, "as flash attention would"
            return super().forward(ids)

    module = HalfOnly(small.reference.spec).half()
    module.load_state_dict(small.reference.state_dict())
    bundle = ed.export(module, tmp_path / "b", config=config(), max_length=48)
    assert "runs only in float16" in bundle.manifest.verification.detail
    with pytest.raises(ed.ParityError, match="what its config describes"):
        ed.export(module, tmp_path / "b", config=config({"gate_temp": 2}), max_length=48)


def test_the_whole_context_is_checked_and_the_length_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "engram_deploy.parity.cases._LONG_LOGITS", 11 * 500
    )  # as a large vocabulary
    checkpoint(tmp_path / "source", max_seq_len=5000)
    bundle = ed.export(tmp_path / "source", tmp_path / "b", verify=False).path
    change_weight(bundle, "rope.sin", lambda table: np.vstack([table[:4900], -table[4900:]]))
    report = ed.verify(bundle, tmp_path / "source", backend="cpu")
    assert report.length == 5000 and report.first_divergence.position >= 4900
    short = ed.verify(bundle, tmp_path / "source", backend="cpu", check_length=100)
    assert short.passed and "100 of the context's 5,000 tokens" in str(short)


def test_a_fault_in_a_late_row_is_found(small, monkeypatch):
    feed_outputs = ed.Batch.feed_outputs

    def faulty(batch, tokens):
        rows = (outputs := feed_outputs(batch, tokens))["logits"]
        if len(rows) > 30 and len(rows[30]) == len(rows[29]):
            rows[30] = rows[29]
        return outputs

    monkeypatch.setattr(ed.Batch, "feed_outputs", faulty)
    first = ed.verify(small.bundle, small.source, backend="cpu").first_divergence
    assert (first.case, first.row) == ("32 rows", 30)


@pytest.mark.parametrize("side", ["bundle", "source"])
def test_running_out_of_memory_is_no_parity_failure(cli, small, monkeypatch, side):
    def refuse(*arguments):
        raise OutOfMemoryError("No room.")

    if side == "bundle":
        monkeypatch.setattr(CpuBackend, "allocate", refuse)
    else:
        monkeypatch.setattr(ModelReference, "_logits", lambda *_: torch.empty(1 << 60))
    result = cli("verify", small.bundle, "--source", small.source, "--backend", "cpu")
    assert result.status == 2 and "--check-length" in result.err


def test_the_gain_is_what_context_adds():
    certain = np.where(np.eye(4, dtype=bool), 50.0, 0)
    assert context_gain(certain) == pytest.approx(np.log(4))
    assert context_gain(certain[[0, 0, 0]]) == pytest.approx(0)
    ids = np.arange(401) % 4
    hopes = np.log(np.where(np.eye(4, dtype=bool), 0.7, 0.1))[(ids + 1) % 4]
    assert context_gain(hopes) == pytest.approx(0.7 * np.log(2.8) + 0.3 * np.log(0.4), abs=1e-4)
    assert context_gain(hopes, [ids]) == context_gain(hopes)  # it never counts for more
    ids = (ids + (np.arange(401) % 5 < 2)) % 4  # it is right at three positions in five
    assert context_gain(hopes, [ids]) == pytest.approx(
        0.6 * np.log(2.8) + 0.4 * np.log(0.4), abs=1e-2
    )


def test_the_default_budget_is_a_tenth_of_the_gain(tmp_path):
    """Small logits make every KL small, and the model's knowledge with it."""
    model = scaled(checkpoint(tmp_path / "source"), norm=0.05, wq=3, wk=3)
    options = {"config": config(), "weights": "int4", "max_length": 64}
    bundle = ed.export(model, tmp_path / "b", verify=False, **options).path
    report = ed.verify(bundle, model, config=config(), backend="cpu", min_top1=0)
    assert report.loss.budget.max_kl == pytest.approx(report.loss.gain / 10)
    assert report.kl < 1e-3 and report.first_divergence is None and not report.passed
    assert ed.verify(bundle, model, config=config(), backend="cpu", max_kl=1e-3, min_top1=0).passed


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The weights of a model that has learned a rule with hash seed 5, and some of its data."""
    rng, fields = np.random.default_rng(0), config({"seed": 5}, max_seq_len=32)
    follows, ids = rng.integers(11, size=(11, 11)), rng.integers(11, size=(200, 32))
    for position in range(2, 32):
        ids[:, position] = follows[ids[:, position - 2], ids[:, position - 1]]
    torch.manual_seed(0)
    model = Transformer(spec_from_config(fields))
    optimizer, rows = torch.optim.Adam(model.parameters(), 1e-2), torch.tensor(ids)
    for batch in torch.cat([rows] * 3).split(20):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimizer.step()
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("trained") / "model.pt")
    return path, ids[:20]


def test_a_scrambled_hash_gives_away_a_wrong_seed(trained, tmp_path):
    path, ids = trained
    for seed in 5, 6:
        options = {"config": config({"seed": seed}, max_seq_len=32), "ids": ids}
        bundle = ed.export(path, tmp_path / "b", **options)
        assert ("`seed` is probably wrong" in bundle.manifest.verification.detail) == (seed == 6)


def test_a_long_repeat_does_not_decide_whether_the_seed_is_right(trained):
    path, ids = trained
    source = read_checkpoint(path, config=config({"seed": 5}, max_seq_len=32))
    assert check_hash(source, [*ids, *np.full((100, 32), 3)]).confirmed


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 10), (10, 4990, 5000)])
def test_scrambles_that_happen_to_agree_confirm_no_wrong_seed(gain, least, most):
    """Every hash's loss has a luck of its own, and only the right one has a gain as well."""
    rng = np.random.default_rng(0)
    leads = (partial(rng.normal, gain + luck) for luck in rng.normal(size=5000))
    assert least <= sum(map(is_beyond_chance, leads)) <= most


def test_a_sample_is_encoded_as_the_source_does_it(small, tmp_path):
    (tmp_path / "sample.txt").write_text("xyzzy")
    other = config(alphabet={"x": 1, "y": 2, "z": 3})
    report = ed.verify(small.bundle, small.source, config=other, text=tmp_path / "sample.txt")
    assert report.problems == ["The bundle and the source differ in the alphabet."]
    assert report.hash_check.tokens == 4
