"""The dry run: the `dry_*.py` tests, each time in a process whose CUDA launches nothing.

To run only some of them, put pytest's options in DRY_RUN, as in `DRY_RUN="-k fp16 -x"`.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("tensorrt_rtx")

import engram_deploy as ed
from tests.null_cuda import kinds, library
from tests.tampering import copy_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it stands in for Linux libraries")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The library and the bundles. Engines must be built here, where there is no false driver."""
    folder = tmp_path_factory.mktemp("dry")
    library.build(folder)
    kinds.export_all(folder)
    return folder


@pytest.mark.parametrize(
    ("tests", "sm"),
    [("provider", 80), ("provider", 90), ("provider", 120), ("backends", 86), ("encoders", 90)],
)
def test_dry_run(folder, tests, sm):
    file = Path(__file__).with_name(f"dry_{tests}.py")
    command = [sys.executable, "-m", "pytest", file, "-p", "tests.null_cuda.fixtures", "--tb=short"]
    command += ["-p", "no:unraisableexception"]  # it collects garbage for seconds at the end
    result = subprocess.run(
        [*command, *shlex.split(os.environ.get("DRY_RUN", ""))],
        env=library.environment(folder, sm) | {"DRY_RUN_BUNDLES": str(folder)},
        cwd=file.parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]


@pytest.mark.parametrize(("name", "fused_layers"), list(zip(kinds.TRACED, (0, 2, 1), strict=True)))
def test_a_traced_decoder_builds_into_an_engine(folder, tmp_path, name, fused_layers):
    bundle = copy_of(folder / name, tmp_path)
    kernels = ed.build_engine(bundle, library="tensorrt-rtx", max_batch=2, max_chunk=16).kernels
    assert kernels and sum("_mha_" in kernel for kernel in kernels) >= fused_layers
