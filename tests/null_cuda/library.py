"""Building the do-nothing CUDA, and reading its log from a process that runs on it."""

import ctypes
import importlib.util
import os
import re
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

_LIBRARIES = ["cuda.so.1", "cudart.so.13", "cublas.so.13", "cublasLt.so.13", "curand.so.10"]
LAUNCHES = ("kernel", "memset", "copy", "upload", "download")


def provider_library():
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    return package / "capi/libonnxruntime_providers_cuda.so"


def build(folder):
    """Each CUDA function that we do not define fails if called.

    A CUDA build of PyTorch, which the tests import, links to many that the provider does not.
    """

    def run(*command):
        return subprocess.check_output(command, cwd=folder, text=True)

    nvidia = distribution("nvidia-cuda-runtime").locate_file("nvidia")
    headers = nvidia / "cu13/include"
    source = Path(__file__).with_name("null_cuda.cpp")
    run("c++", "-std=gnu++17", "-fPIC", "-c", source, f"-I{headers}", "-o", "known.o")
    known, by_version = set(run("nm", "--defined-only", "known.o").split()), defaultdict(list)
    symbols = run("nm", "--dynamic", "--undefined-only", provider_library()).split()
    symbols = [symbol for symbol in symbols if symbol.startswith(("cu", "__cuda"))]
    for real in (path for name in _LIBRARIES for path in nvidia.glob(f"*/lib/lib{name}")):
        symbols += re.findall(r" T (\w+@@\S+)", run("nm", "--dynamic", "--defined-only", real))
    for name, _, version in {symbol.replace("@@", "@").partition("@") for symbol in symbols}:
        by_version[version].append(name)
    wanted = {name for names in by_version.values() for name in names}
    wanted |= set(
        re.findall(r"CUresult\s+CUDAAPI\s+(cu[A-Za-z0-9]+)\(", (headers / "cuda.h").read_text())
    )
    unknown = sorted(wanted - known)
    (folder / "unknown.c").write_text(
        "int null_unknown(const char *);\n"
        + "".join(f'int {name}(void) {{ return null_unknown("{name}"); }}\n' for name in unknown)
    )
    (folder / "versions").write_text(
        "".join(f"{v} {{ {'; '.join(names)}; }};\n" for v, names in by_version.items() if v)
    )
    run("cc", "-fPIC", "-c", "unknown.c")
    run("c++", "-shared", "known.o", "unknown.o", "-Wl,--version-script=versions", "-o", "null.so")
    for name in _LIBRARIES:
        (folder / f"lib{name}").symlink_to("null.so")


def environment(folder, sm):
    """For a process that is to see two GPUs of that architecture."""
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "NULL_CUDA_SM": str(sm)}


def _hide_cudnn():
    """The provider would start the one that comes with PyTorch, which needs a real GPU."""
    import onnxruntime as ort

    class Session(ort.InferenceSession):
        def __init__(self, graph, options=None, providers=(), **others):
            for provider, settings in (entry for entry in providers if isinstance(entry, tuple)):
                if provider == "CUDAExecutionProvider":
                    settings["enable_cudnn"] = 0
            super().__init__(graph, options, providers, **others)

    ort.InferenceSession, os.environ["ORT_ENABLE_CUDNN_FLASH_ATTENTION"] = Session, "0"


class NullCuda:
    def __init__(self):
        # Loaded first, or ONNX Runtime would find the real runtime that comes with the headers.
        self._library, *_ = (ctypes.CDLL(f"lib{name}") for name in _LIBRARIES)
        _hide_cudnn()
        self._library.null_take_log.restype = ctypes.c_char_p
        for name in "null_exchange", "null_live_bytes", "null_live_objects":
            getattr(self._library, name).restype = ctypes.c_long
        self.sm, self.faults, self._functions = int(os.environ["NULL_CUDA_SM"]), [], []

    def log(self):
        """The lines since the last call. Faults are also kept, so that none can be missed."""
        lines = self._library.null_take_log().decode().splitlines()
        self.faults += [line for line in lines if line.startswith("fault")]
        return lines

    def last_step(self):
        """The launches, copies and memsets of the last replayed graph, and any that followed it."""
        lines = self.log()
        start = len(lines) - lines[::-1].index("replay")
        return [line for line in lines[start:] if line.startswith(LAUNCHES)]

    def on_device(self, address, size):
        return self._library.null_on_device(ctypes.c_void_p(address), ctypes.c_size_t(int(size)))

    def enqueue(self, stream, work):
        """Puts a Python function on the stream, where a graph captures it like a kernel."""

        def guarded(_):
            try:
                work()
            except Exception as error:
                self.faults.append(repr(error))

        self._functions.append(function := ctypes.CFUNCTYPE(None, ctypes.c_void_p)(guarded))
        assert not self._library.cuLaunchHostFunc(ctypes.c_void_p(stream), function, None)

    @property
    def live_bytes(self):
        return self._library.null_live_bytes()

    @property
    def live_objects(self):
        """Blocks of device and pinned memory, and graphs."""
        return self._library.null_live_objects()

    @contextmanager
    def setting(self, name, value):
        before = self._library.null_exchange(name.encode(), ctypes.c_long(value))
        try:
            yield
        finally:
            self._library.null_exchange(name.encode(), ctypes.c_long(before))


def moved(lines, direction):
    """The bytes of each "upload" or "download"."""
    return [int(line.split()[1]) for line in lines if line.startswith(direction)]
