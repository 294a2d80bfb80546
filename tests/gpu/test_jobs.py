"""The paths that only a GPU takes: queued and replayed steps, tails, and the self-check."""

import shutil

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("hypothesis")
pytest.importorskip("polygraphy")
pytest.importorskip("transformers")

import engram_deploy as ed
from engram_deploy.runtimes.backends.device import Device
from tests.encoder_models import letter_tokenizer
from tests.gpu.test_backends import ROUTES, built, library_for
from tests.hooked_models import modern_bert
from tests.null_cuda import kinds
from tests.runtimes.test_pipeline import assert_each_is_as_alone, assert_jobs_agree, rows_of
from tests.small_models import checkpoint, random_ids

EACH_ROUTE = pytest.mark.parametrize("route", ["cuda", "tensorrt", "tensorrt-rtx"])
EXAMPLE = {"input_ids": random_ids(1, 4), "attention_mask": np.ones((1, 4), np.int64)}
SAMPLING = [
    {},
    {"seed": 0},
    {"seed": 1, "top_k": 7, "temperature": 3},
    {"seed": 2, "top_p": 0.6, "temperature": 0.7},
    {"seed": 3, "min_p": 0.05, "logit_bias": {3: 4, 5: -np.inf}},
    {"seed": 4, "top_p": 0.99, "temperature": 5},  # a nucleus that is left to the host
]


def decoder(folder, device, route, sizes, **options):
    library, reference = library_for(device, route), checkpoint(folder / "source", **sizes)
    bundle = ed.export(folder / "source", folder / "b", verify=False, **ROUTES[route] | options)
    return ed.load(bundle.path, built(bundle.path, library)), reference


@EACH_ROUTE
def test_any_rows_and_forks(tmp_path, device, route):
    (model, reference), rng = decoder(tmp_path, device, route, {}), np.random.default_rng(0)
    for count in 1, 3, 40, 3:
        rests = (rng.integers(1, 70, rng.integers(1, 4)) for _ in range(count))
        families = [(int(rng.integers(250)), own.tolist()) for own in rests]
        assert_each_is_as_alone(model, reference, rows_of(families))


@EACH_ROUTE
@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_the_jobs_give_what_they_do_on_a_cpu(tmp_path, device, route, kind):
    pytest.importorskip("pysam")
    if kind == "decoder":
        model, _ = decoder(
            tmp_path, device, route, {"alphabet": dict(zip("ACGTN", range(5, 10), strict=True))}
        )
    else:
        library, options = library_for(device, route), {"tokenizer": letter_tokenizer()}
        module, options = modern_bert(layers=3, context=160), options | ROUTES[route]
        bundle = ed.export_module(module, EXAMPLE, tmp_path / "b", verify=False, **options)
        model = ed.load(bundle.path, built(bundle.path, library))
    for _ in range(2):  # the second time, every step is a replay
        assert_jobs_agree(model, ed.load(tmp_path / "b", "cpu"), tmp_path)


@EACH_ROUTE
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("vocab_size", [11, 1031, 50257])
def test_the_device_chooses_what_the_host_would(tmp_path, device, route, vocab_size, precision):
    """Both read the same logits, which in fp16 have many ties."""
    model, _ = decoder(tmp_path, device, route, {"vocab_size": vocab_size}, precision=precision)
    prompts = random_ids(16, 5, vocab=vocab_size)
    for options in SAMPLING:
        ours, hosts = (
            model.generate(
                prompts, 20, speculate=False, cache_salt=str(p), logits_processor=p, **options
            )
            for p in (None, lambda ids, logits: logits)
        )
        # Among many thousands of tokens, rounding now and then moves a boundary past the draw.
        assert sum(a != b for a, b in zip(ours, hosts, strict=True)) <= 2, options


@pytest.mark.parametrize("name", [*kinds.DECODERS, *kinds.ENCODERS, *kinds.STOCK_ENCODERS])
def test_each_kind_of_bundle_passes_its_self_check(tmp_path, device, name):
    library_for(device, "cuda")
    if name in kinds.DECODERS:
        source, options = kinds.DECODERS[name]
        checkpoint(tmp_path / "source", **kinds.SOURCES[source])
        ed.export(tmp_path / "source", tmp_path / "b", verify=False, **options)
    else:
        make, options = kinds.STOCK_ENCODERS.get(name) or (modern_bert, kinds.ENCODERS[name])
        ed.export_module(make(), EXAMPLE, tmp_path / "b", verify=False, **options)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ed.BackendError, match="self-check"):
        patch.setattr(Device, "capture", lambda device, enqueue: lambda: None)
        ed.load(tmp_path / "b", "cuda")
    assert ed.load(tmp_path / "b", "cuda").backend == "cuda"


@pytest.mark.parametrize("name", ["2", "3", "4", "4-encoder", "5-traced", "6", "6-int4"])
def test_a_bundle_of_an_earlier_format_passes_its_self_check(tmp_path, device, request, name):
    library_for(device, "cuda")
    saved = request.config.rootpath / "tests/data/bundles" / f"format-{name}"
    assert ed.load(shutil.copytree(saved, tmp_path / "b"), "cuda").backend == "cuda"
