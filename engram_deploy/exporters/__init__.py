"""A spec and its tensors, written as ONNX."""
