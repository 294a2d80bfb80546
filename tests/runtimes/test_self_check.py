"""What export records for a GPU's self-check, and what `load` says. The dry run plants faults."""

import numpy as np
import pytest

import engram_deploy as ed
from engram_deploy.runtimes.self_check import check_backend, relative_error
from tests.conftest import DATA
from tests.like_a_gpu import like_a_gpu
from tests.tampering import change_weight, copy_of

UNVERIFIED = "This bundle has never been verified"


@pytest.fixture(autouse=True)
def _first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def check(bundle, on_cpu=None):
    model = like_a_gpu(bundle)
    model.backend = "cuda"
    check_backend(model, on_cpu)


@pytest.mark.parametrize("name", ["format-7", "format-7-encoder"])
def test_a_released_recording_still_passes_without_the_cpu(name):
    check(DATA / "bundles" / name)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "weights": "int8"}])
def test_export_records_outputs_that_another_model_does_not_give(small, tmp_path, options):
    bundle = ed.export(small.source, tmp_path / "b", **options).path
    if not options:
        check(bundle)
    change_weight(bundle, "layers.1.norm1.weight", lambda weight: -weight)
    with pytest.raises(ed.BackendError, match=r"cuda.*self-check.*recorded at export.*backend cpu"):
        check(bundle)


def test_a_bundle_with_no_recording_is_compared_with_the_cpu(small, tmp_path):
    change_weight(other := copy_of(small.bundle, tmp_path), "norm.weight", lambda w: 1.1 * w)
    with pytest.raises(ed.BackendError, match="differ from the CPU's"):
        check(small.bundle, lambda: ed.load(other, "cpu"))
    check(small.bundle, lambda: ed.load(small.bundle, "cpu"))


def test_one_wrong_entry_or_a_nan_is_an_error_and_a_ruled_out_token_is_none():
    true = np.random.default_rng(0).normal(size=(50, 64))
    true[:, 3] = -np.inf
    assert relative_error(true, true) == 0
    assert relative_error(np.r_[true[:-1], true[:1]], true) > 1
    assert not relative_error(np.where(true > 2, np.nan, true), true) < 1


@pytest.mark.filterwarnings(f"error:{UNVERIFIED}")
def test_load_says_that_a_bundle_is_unverified_until_it_is(small):
    with pytest.warns(UserWarning, match=f"{UNVERIFIED}.*turned off.*engram-deploy verify"):
        ed.load(small.bundle, "cpu")
    assert ed.verify(small.bundle, small.source, backend="cpu").passed
    ed.load(small.bundle, "cpu")
