"""One GPU: its memory, one stream, and CUDA graphs.

It calls the driver, since `cuda.core` would leave the caller's thread on our device, and PyTorch
on that thread would follow it there.
"""

import ctypes
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from engram_deploy.errors import BackendError, OutOfMemoryError, pip_install

_OLDEST_CUDA = 13  # what the GPU builds of ONNX Runtime and TensorRT link to


def driver_installed() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def load_driver() -> Any:
    if not driver_installed():
        raise BackendError("No NVIDIA GPU is usable: the CUDA driver is not installed.")
    try:
        from cuda.bindings import driver
    except ImportError:
        raise BackendError(f"GPU backends need `{pip_install('driver')}`.") from None
    return driver


def gpu_problem(index: int = 0) -> str | None:
    """Why that GPU cannot be used, if it cannot. Takes no GPU memory."""
    try:
        _find(load_driver(), index)
    except BackendError as error:
        return str(error)
    return None


def _find(driver: Any, index: int) -> Any:
    (status,) = driver.cuInit(0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(f"No NVIDIA GPU is usable: the CUDA driver reports {status.name}.")
    if (version := _cuda_version(driver))[0] < _OLDEST_CUDA:
        raise BackendError(
            "The NVIDIA driver is too old: it supports CUDA {}.{}, and the GPU backends need "
            "CUDA {}. Install driver 580 or later.".format(*version, _OLDEST_CUDA)
        )
    if index >= (count := _checked(driver, "cuDeviceGetCount")):
        raise BackendError(f"There is no GPU {index}: the driver sees {count}, numbered from 0.")
    return _checked(driver, "cuDeviceGet", index)


def _cuda_version(driver: Any) -> tuple[int, int]:
    return divmod(_checked(driver, "cuDriverGetVersion") // 10, 100)


def _checked(driver: Any, function: str, *arguments: Any) -> Any:
    """Calls the driver, and returns its one result, if it has one."""
    status, *results = getattr(driver, function)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise out_of_memory(function)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(f"CUDA's {function} failed with {status.name}.")
    return results[0] if results else None


def out_of_memory(where: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"The GPU is out of memory ({where}). Use fewer rows, or export with a smaller "
        "--max-length, --precision fp16 or --tables-on host."
    )


class Device:
    """Get one with `open_device`."""

    def __init__(self, index: int) -> None:
        self.index, self.driver = index, load_driver()
        handle, attribute = _find(self.driver, index), self.driver.CUdevice_attribute
        self.name = self.call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        self.capability = 10 * self.call(
            "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle
        ) + self.call(
            "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle
        )
        self.total_memory: int = self.call("cuDeviceTotalMem", handle)
        self.cuda_version = _cuda_version(self.driver)
        self.identity = f"{self} {self.cuda_version}"
        # One step at a time on each GPU, since steps share its stream and their scratch memory.
        self._lock, self._depth = threading.RLock(), 0
        self._dropped: deque[tuple[str, Any]] = deque()
        # The primary context is the one that TensorRT, ONNX Runtime and PyTorch use.
        self._context = self.call("cuDevicePrimaryCtxRetain", handle)
        with self.current():
            flags = self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = int(self.call("cuStreamCreate", flags))

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability})"

    @property
    def pass_tokens(self) -> int:
        """Of a job's step: enough to fill a large GPU, and few enough to fit a small one."""
        return min(max(1 << (self.total_memory >> 20).bit_length() - 1, 4096), 32768)

    def check_holds(self, size: int) -> None:
        """Refuses weights that cannot fit, before any of them is read."""
        if size > self.total_memory:
            raise BackendError(
                f"The weights take {size / 1e9:,.1f} GB, and {self} has "
                f"{self.total_memory / 1e9:,.1f} GB. Export with --tables-on host or --tables int8."
            )

    def call(self, function: str, *arguments: Any) -> Any:
        return _checked(self.driver, function, *arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Gives this thread the GPU. Every other method, and every library call, needs it."""
        with self._lock:
            self.call("cuCtxPushCurrent", self._context)
            self._depth += 1
            try:
                yield
            finally:
                while self._depth == 1 and self._dropped:
                    function, handle = self._dropped.popleft()
                    self.driver.cuStreamSynchronize(self.stream)  # a queued copy may still read it
                    getattr(self.driver, function)(handle)
                self._depth -= 1
                self.driver.cuCtxPopCurrent()

    def free_with(self, owner: object, function: str, handle: Any) -> None:
        """Calls the driver's `function` on `handle` once `owner` is dropped and the GPU is idle.

        The collector may drop it on any thread, and in the middle of a capture, so this never waits
        for the lock: whoever holds it frees the handle on leaving.
        """

        def free() -> None:
            self._dropped.append((function, handle))
            if self._lock.acquire(blocking=False):
                try:
                    with self.current():
                        pass
                finally:
                    self._lock.release()

        weakref.finalize(owner, free).atexit = False

    def pinned(self, size: int) -> np.ndarray:
        """Host bytes that the GPU copies without staging, freed with the last view of them."""
        with self.current():
            address = int(self.call("cuMemHostAlloc", size, 0))
        block = (ctypes.c_uint8 * size).from_address(address)
        self.free_with(block, "cuMemFreeHost", address)
        return np.frombuffer(memoryview(block), np.uint8)

    def copy_2d(
        self, to: int, pitch: int, source: int, source_pitch: int, width: int, height: int
    ) -> None:
        """Copies `height` runs of `width` bytes within the device. A pitch is a run's spacing."""
        copy = self.driver.CUDA_MEMCPY3D()  # the 2-D copy may refuse a pitch that it did not choose
        copy.srcMemoryType = copy.dstMemoryType = self.driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.dstDevice, copy.dstPitch, copy.dstHeight = to, pitch, height
        copy.srcDevice, copy.srcPitch, copy.srcHeight = source, source_pitch, height
        copy.WidthInBytes, copy.Height, copy.Depth = width, height, 1
        self.call("cuMemcpy3DAsync", copy, self.stream)

    def copy(self, to: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoDAsync", to, source, size, self.stream)

    def clear_2d(self, to: int, pitch: int, width: int, height: int) -> None:
        self.call("cuMemsetD2D8Async", to, pitch, 0, width, height, self.stream)

    def upload(self, address: int, array: np.ndarray) -> None:
        self.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: np.ndarray, address: int) -> None:
        self.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Records what `enqueue` puts on the stream, without running it. Returns the replay."""
        mode = self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call("cuStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        except BaseException:
            status, partial = self.driver.cuStreamEndCapture(self.stream)
            if status == self.driver.CUresult.CUDA_SUCCESS:
                self.driver.cuGraphDestroy(partial)
            raise
        graph = self.call("cuStreamEndCapture", self.stream)
        try:
            executable = self.call("cuGraphInstantiate", graph, 0)
        finally:
            self.call("cuGraphDestroy", graph)

        def replay() -> None:
            self.call("cuGraphLaunch", executable, self.stream)

        self.free_with(replay, "cuGraphExecDestroy", executable)
        return replay


class DeviceMemory:
    """Zeroed, on a 256-byte boundary, and freed when dropped."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        with device.current():
            self.address = int(device.call("cuMemAlloc", max(size, 1)))
            device.free_with(self, "cuMemFree", self.address)
            device.call("cuMemsetD8Async", self.address, 0, size, device.stream)


class Event:
    """A point in the stream, which the host can wait for while later work goes on."""

    def __init__(self, device: Device) -> None:
        flags = device.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._device, self._handle = device, device.call("cuEventCreate", flags)
        device.free_with(self, "cuEventDestroy", self._handle)

    def record(self) -> None:
        self._device.call("cuEventRecord", self._handle, self._device.stream)

    def wait(self) -> None:
        self._device.call("cuEventSynchronize", self._handle)


_OPENED: dict[int, Device] = {}


def open_device(index: int) -> Device:
    """Kept for the life of the process, since libraries hold on to its stream."""
    return _OPENED.get(index) or _OPENED.setdefault(index, Device(index))
