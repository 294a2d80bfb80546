"""A stand-in for TensorRT's runtime, which does not start without a real driver.

An engine's graph is run by ONNX Runtime's CPU provider, in the do-nothing CUDA's memory. So values
flow through our copies, captures and replays. Every call is also checked against the real bindings.
None of this is evidence that a GPU gives right results.
"""

import hashlib
import re
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import tensorrt_rtx

from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.bundle.tails import TAIL_FILES
from engram_deploy.exporters.engines.build import profiles, tail_profile


class Checked:
    """Allows only what the real class of the same name has, called with as many arguments."""

    used = set()  # noqa: RUF012  (class, member, argument count), for checks against TensorRT 11

    def __getattribute__(self, name):
        value = object.__getattribute__(self, name)
        if name.startswith("_"):
            return value
        if not callable(value):
            check_member(tensorrt_rtx, type(self).__name__, name, None)
            return value

        def call(*arguments):
            check_member(tensorrt_rtx, type(self).__name__, name, len(arguments))
            return value(*arguments)

        return call

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            check_member(tensorrt_rtx, type(self).__name__, name, None)
        object.__setattr__(self, name, value)


def check_member(trt, owner, name, count):
    member = getattr(getattr(trt, owner), name)
    if count is not None:
        overloads = re.findall(rf"{name}\(self: [\w.]+(.*)\) ->", member.__doc__)
        counts = [(len(re.findall(r", \w+: ", text)), text.count(" = ")) for text in overloads]
        assert any(total - optional <= count <= total for total, optional in counts), name
    Checked.used.add((owner, name, count))


class IRuntimeCache(Checked):
    """Holds one byte for each time that it was saved."""

    _content = b""

    def deserialize(self, blob):
        self._content = blob
        return True

    def serialize(self):
        return self._content + b"."


class IRuntimeConfig(Checked):
    def set_execution_context_allocation_strategy(self, strategy):
        pass

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return True


class IExecutionContext(Checked):
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses, self._scratch = engine, {}, {}, None

    def set_optimization_profile_async(self, profile, stream):
        self._profile = self._engine._profiles[profile]
        return True

    def set_device_memory(self, address, size):
        self._scratch = address, size

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        declared = {port.name: port.shape for port in self._engine._ports.inputs}
        bounds = (self._profile.get(axis, (axis,)) for axis in declared.get(name, ["batch"]))
        return all(b[0] <= size <= b[-1] for b, size in zip(bounds, shape, strict=False))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0

    def execute_async_v3(self, stream):
        session, gpu = self._engine._session, self._engine._gpu
        states, shapes = self._engine._states, self._shapes
        ports, binding = self._engine._ports, session.io_binding()
        sizes = {
            axis: size
            for port in ports.inputs
            for axis, size in zip(port.shape, shapes[port.name], strict=True)
            if isinstance(axis, str)
        }
        reads = [(port.name, port.dtype, shapes[port.name]) for port in ports.inputs]
        writes = [(port.name, port.dtype, port.sized(**sizes)) for port in ports.outputs]
        reads += [(state.input, state.dtype, shapes[state.input]) for state in states]
        writes += [(state.output, state.dtype, shapes[state.input]) for state in states]
        for bind, tensors in (binding.bind_input, reads), (binding.bind_output, writes):
            for name, dtype, shape in tensors:  # TensorRT needs all of them bound
                bind(name, "cpu", 0, DTYPES[dtype].onnx, shape, self._addresses[name])
        extents = [
            (self._addresses[n], np.prod(s) * DTYPES[t].numpy.itemsize)
            for n, t, s in reads + writes
        ]

        def run():
            assert all(gpu.on_device(*extent) for extent in [*extents, self._scratch])
            self._engine._windows.append(sizes.get("window"))
            session.run_with_iobinding(binding)

        gpu.enqueue(stream, run)
        return True


class ICudaEngine(Checked):
    device_memory_size_v2 = 1024

    def __init__(self, gpu, bundle, record, tail):
        manifest, sizes = bundle.manifest, (record.max_batch, record.max_chunk)
        if tail:
            graph, self._ports, self._states = (
                bundle.path / TAIL_FILES[tail],
                manifest.tails[tail],
                (),
            )
            self._profiles = [tail_profile(*sizes)]
        else:
            graph, self._ports = bundle.graph(), manifest.model.ports("model.onnx")
            self._states, self._profiles = manifest.model.states, profiles(manifest, *sizes)
        self._session = ort.InferenceSession(graph, providers=["CPUExecutionProvider"])
        self._gpu, self._windows = gpu, []  # of each step that ran

    def get_aliased_input_tensor(self, name):
        return {state.output: state.input for state in self._states}.get(name)

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        return IExecutionContext(self)


class Runtime(Checked):
    def __init__(self, engines):
        self._engines = engines  # by digest

    def deserialize_cuda_engine(self, content):
        return self._engines[hashlib.sha256(content).hexdigest()]


class HostTensorRt(SimpleNamespace):
    __hash__ = object.__hash__

    def __init__(self, gpu, bundle, record):
        engines = {tail: ICudaEngine(gpu, bundle, record, tail) for tail in record.files}
        by_digest = {file.sha256: engines[tail] for tail, file in record.files.items()}
        super().__init__(Runtime=lambda logger: Runtime(by_digest), windows=engines[None]._windows)

    def __getattr__(self, name):
        return getattr(tensorrt_rtx, name)
