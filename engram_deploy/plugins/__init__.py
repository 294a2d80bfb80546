"""The CUDA hash kernel, and the TensorRT plugin that embeds it."""

PLUGIN_NAMESPACE = "engram_deploy"
PLUGIN_NAME = "NgramHash"
