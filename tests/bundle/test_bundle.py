import subprocess
import sys

import numpy as np
import pytest

import engram_deploy as ed
from engram_deploy.bundle.manifest import FORMAT_VERSION
from tests.conftest import DATA
from tests.tampering import copy_of, editing_manifest


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_still_opens(version):
    bundle = DATA / f"bundles/format-{version}"
    assert ed.verify(bundle, expected=bundle.with_suffix(".npz"), backend="cpu").passed
    assert ed.load(bundle, "cpu").encode("CAT") == [1, 0, 3]


@pytest.mark.parametrize(
    "name",
    [
        "format-1-tensorrt",
        "format-1-traced",
        "format-4-encoder",
        "format-5-traced",
        "format-7-encoder",
    ],
)
def test_every_released_kind_still_opens(name):
    bundle = DATA / "bundles" / name
    assert ed.verify(bundle, expected=bundle.with_suffix(".npz"), backend="cpu").passed


@pytest.mark.parametrize("name", ["format-5-int4", "format-6-int4"])
def test_released_integers_still_verify_against_their_source(name):
    bundle = DATA / "bundles" / name
    assert ed.verify(bundle, DATA / "bundles/int4-source", backend="cpu").passed


def test_a_released_table_file_is_still_read_the_same():
    bundle = DATA / "bundles/format-1-host-int4"
    recorded = np.load(bundle.with_suffix(".npz"))
    logits = ed.load(bundle, "cpu").logits(recorded["input_ids"])
    np.testing.assert_allclose(logits, recorded["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["manifest.json", "model.onnx", "model.onnx.data"])
def test_a_truncated_or_missing_file_is_named(small, tmp_path, name):
    file = copy_of(small.bundle, tmp_path) / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ed.BundleError, match=f"{name} is truncated"):
        ed.load(file.parent)
    file.unlink()
    with pytest.raises(ed.BundleError, match=name):
        ed.load(file.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1, "model": "unknown"}, "newer.*Upgrade"),
        ({"files": {"../source/config.json": {"size": 1, "sha256": ""}}}, "invalid"),
        ({"options": None}, "options"),
    ],
)
def test_bad_manifests(small, tmp_path, change, message):
    bundle = copy_of(small.bundle, tmp_path)
    with editing_manifest(bundle) as fields:
        fields.update(change)
    with pytest.raises(ed.BundleError, match=message):
        ed.load(bundle)


def test_a_checkpoint_is_not_a_bundle(small):
    with pytest.raises(ed.BundleError, match="engram-deploy export"):
        ed.load(small.source)


def test_serving_needs_no_export_library(small):
    blocked = [
        "torch",
        "onnx",
        "onnx_ir",
        "polygraphy",
        "safetensors",
        "huggingface_hub",
        "transformers",
    ]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}));"
        "from engram_deploy.cli import main; main()"
    )

    def run(*arguments):
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("generate", small.bundle, "--prompt", "ACGT").returncode == 0
    refused = run("export", small.source, "-o", "unused")
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
