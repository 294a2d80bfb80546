"""Imports TensorRT's real Python bindings without its libraries, to check names and signatures."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

_PRELUDE = """
import sys
import tensorrt_bindings as tensorrt
sys.modules["tensorrt"] = tensorrt
"""
# What the bindings link to. Importing them calls none of it.
_SYMBOLS = """
createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins
"""


def run_with_tensorrt_bindings(script, folder):
    if not (importlib.util.find_spec("tensorrt_bindings") and shutil.which("cc")):
        pytest.skip("needs tensorrt-cu13-bindings and a C compiler")
    major = re.match(r"\d+", version("tensorrt-cu13-bindings"))[0]
    source = "".join(f"void {name}(void) {{}}" for name in _SYMBOLS.split())
    for name in "nvinfer", "nvinfer_plugin", "nvonnxparser":
        command = ["cc", "-shared", "-xc", "-", "-o", folder / f"lib{name}.so.{major}"]
        subprocess.run(command, input=source, text=True, check=True)
    result = subprocess.run(
        [sys.executable, "-c", _PRELUDE + script],
        env=os.environ | {"LD_LIBRARY_PATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
