import copy
import gc
import json
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from safetensors.torch import save_file

import engram_deploy as ed
from engram_deploy.bundle.hub import LONGEST_WAIT
from engram_deploy.cli import main
from tests.small_models import checkpoint, named_weight

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

DATA = Path(__file__).parent / "data"
CLUSTER = Path(__file__).parent / "cluster"
TARGETS = ["onnxruntime", "tensorrt"]
ALPHABET = {"A": 5, "C": 6, "G": 7, "T": 8, "N": 9}


def pytest_collection_modifyitems(items):
    """The longest files go first, so that both workers finish together."""
    longest = "test_dry_run.py", "test_docs.py", "test_cached.py", "test_quantization.py"
    longest += "test_guarantees.py", "test_build.py"
    items.sort(key=lambda item: not (item.path.name in longest or CLUSTER in item.path.parents))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the libraries import is never garbage, and each search of it takes half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, 10 * old)  # more is imported while the tests run
        gc.enable()


@dataclass
class Exported:
    source: Path
    bundle: Path
    reference: torch.nn.Module


@dataclass
class Recording:
    source: Path
    config: dict
    arrays: dict


@pytest.fixture(scope="session", params=TARGETS)
def target(request):
    return request.param


def _export(folder, target):
    reference = checkpoint(folder / "source", alphabet=ALPHABET)
    ed.export(folder / "source", folder / "bundle", target=target, verify=False)
    return Exported(folder / "source", folder / "bundle", reference)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The default test model with the default options. Copy it before changing it."""
    return _export(tmp_path_factory.mktemp("small"), "onnxruntime")


@pytest.fixture(scope="session")
def exported(tmp_path_factory, target):
    """The default test model, once for each target."""
    return _export(tmp_path_factory.mktemp(target), target)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the markers of built engines out of the user's own cache."""
    from huggingface_hub import constants  # this fixes the hub's cache before the change

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_list_of_translations():
    """PyTorch parses the source of all its translations to ONNX again for every trace."""
    with pytest.MonkeyPatch.context() as patch:
        if "onnxscript" in sys.modules:  # or else no collected test is likely to trace
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            read_once = cache(ONNXRegistry.from_torchlib)

            def from_torchlib(**options):
                registry = copy.copy(read_once(**options))  # each trace adds ours to it
                registry.functions = {op: [*found] for op, found in registry.functions.items()}
                return registry

            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(from_torchlib))
        yield


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The default test model with a real engine, for 3 rows and 24 tokens a step."""
    pytest.importorskip("tensorrt_rtx")
    exported = _export(tmp_path_factory.mktemp("built"), "tensorrt")
    ed.build_engine(exported.bundle, max_batch=3, max_chunk=24, library="tensorrt-rtx")
    return exported


@pytest.fixture(scope="session")
def model(exported):
    with ed.load(exported.bundle, backend="cpu", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session", params=sorted(DATA.glob("upstream/*.npz")), ids=lambda p: p.stem)
def recording(request, tmp_path_factory):
    """Outputs recorded from upstream's code, with the checkpoint that gave them."""
    arrays = dict(np.load(request.param))
    description = json.loads(str(arrays.pop("description")))
    tensors = {name: named_weight(name, shape) for name, shape in description["shapes"].items()}
    tensors |= {name: torch.tensor(values) for name, values in description["offsets"].items()}
    folder = tmp_path_factory.mktemp(request.param.stem)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(description["config"]))
    return Recording(folder, description["config"], arrays)


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Finished(stop.value.code, *capsys.readouterr())

    return run
