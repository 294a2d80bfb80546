from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")
pytest.importorskip("onnx_ir")
pytest.importorskip("polygraphy")

import engram_deploy as ed
from tests.decoder_models import IDS, capped, family, nano
from tests.hooked_models import Direct, modern_bert
from tests.small_models import checkpoint, random_ids

ROUTES = {
    "cuda": {},
    "cuda-on-tensorrt-graph": {"target": "tensorrt"},
    "tensorrt": {"target": "tensorrt"},
    "tensorrt-plugin": {"target": "tensorrt", "hash": "plugin"},
    "tensorrt-rtx": {"target": "tensorrt"},
}
MODELS = {
    "conv": {"vocab_size": 50257},  # the products wrap around
    "mlp": {"engram": {"fusion_type": "mlp", "gate_temp": 0.5, "pad_id": -100}, "dim": 24},
    "non-causal": {"engram": {"conv_causal": False}},
}


def library_for(device, route):
    """The route's TensorRT library, if it needs one. Skips the test where that cannot run."""
    if route.startswith("cuda"):
        pytest.importorskip("onnxruntime")
        return None
    library = "tensorrt-rtx" if route.endswith("rtx") else "tensorrt"
    trt = pytest.importorskip(library.replace("-", "_"))
    if route.endswith("rtx") and not hasattr(trt.ComputeCapability, f"SM{device.capability}"):
        pytest.skip(f"TensorRT-RTX does not target {device}")
    return library


def built(bundle, library):
    """Builds the engine, if any, and returns the backend's name."""
    return "tensorrt" if library and ed.build_engine(bundle, library=library) else "cuda"


def prepare(folder, device, route, model="conv", **options):
    library = library_for(device, route)
    checkpoint(folder / "source", **MODELS[model])
    ed.export(folder / "source", folder / "bundle", verify=False, **ROUTES[route] | options)
    return built(folder / "bundle", library)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {}) for model in MODELS),
        ("conv", {"precision": "fp16"}),
        ("conv", {"precision": "bf16"}),
        ("conv", {"precision": "fp16", "weights": "int4", "tables": "int8"}),
        ("conv", {"weights": "int8", "tables": "int4"}),
        ("conv", {"tables_on": "host", "hash": None}),
    ],
    ids=str,
)
def test_parity(tmp_path, device, route, model, options):
    backend = prepare(tmp_path, device, route, model, **options)
    # Random weights may lose more to int4 than the default budget allows.
    budget = {"max_kl": 0.2} if options.get("weights") == "int4" else {}
    report = ed.verify(tmp_path / "bundle", tmp_path / "source", backend=backend, **budget)
    assert report.passed, str(report)


@pytest.mark.parametrize("route", ["cuda", "tensorrt", "tensorrt-rtx"])
def test_threads_generate_what_the_cpu_does(tmp_path, device, route):
    backend, prompts = prepare(tmp_path, device, route, "mlp"), random_ids(8, 6).tolist()
    with ed.load(tmp_path / "bundle", backend) as model, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: model.generate([prompt], 40)[0], prompts))
    assert together == ed.load(tmp_path / "bundle", "cpu").generate(prompts, 40)


@pytest.mark.parametrize("route", ["cuda", "tensorrt", "tensorrt-rtx"])
def test_a_traced_module(tmp_path, device, route):
    library, module = library_for(device, route), Direct(lambda h: (h, h.mean(1)))
    ed.export_module(module, random_ids(1, 4), tmp_path / "bundle", **ROUTES[route])
    report = ed.verify(tmp_path / "bundle", module, backend=built(tmp_path / "bundle", library))
    assert report.passed, str(report)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("route", ["cuda", "tensorrt", "tensorrt-plugin", "tensorrt-rtx"])
def test_an_encoder_with_padding_and_windows(tmp_path, device, route, precision):
    pytest.importorskip("transformers")
    library, module, ids = library_for(device, route), modern_bert(layers=3), random_ids(1, 4)
    example, options = {"input_ids": ids, "attention_mask": ids * 0 + 1}, ROUTES[route]
    ed.export_module(module, example, tmp_path / "b", precision=precision, verify=False, **options)
    report = ed.verify(tmp_path / "b", module, backend=built(tmp_path / "b", library))
    assert report.passed, str(report)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("route", ["cuda", "tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize("name", ["nano", "capped", "gemma3_text"])
def test_a_traced_decoder(tmp_path, device, name, route, precision):
    pytest.importorskip("transformers")
    library, options = library_for(device, route), ROUTES[route] | {"precision": precision}
    module = {"nano": nano, "capped": capped}.get(name, lambda: family(name))()
    ed.export_module(module, IDS, tmp_path / "b", cache=True, verify=False, **options)
    report = ed.verify(tmp_path / "b", module, backend=built(tmp_path / "b", library))
    assert report.passed, str(report)
