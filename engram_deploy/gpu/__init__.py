"""The CUDA driver, as far as this package needs it. Needs neither TensorRT nor ONNX Runtime."""

from engram_deploy.gpu.device import Device, DeviceMemory, gpu_problem, open_device

__all__ = ["Device", "DeviceMemory", "gpu_problem", "open_device"]
