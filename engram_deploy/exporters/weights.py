"""A graph's large tensors. Each is read, converted and written in chunks, and never held whole."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.checkpoints import row_chunks, torch_type
from engram_deploy.models.quantization import narrowed_scales

# What the passes may do with a weight follows from its role, and never from its name.
Role = Literal[
    "matrix",  # of a dense layer
    "head",  # the output matrix, which may be the token embedding as well
    "embedding",  # a token embedding that is not the head
    "table",  # Engram's memory
    "scales",  # of a quantised matrix
    "parameter",  # a norm's scale, a bias or the like: it takes the type of what it is applied to
    "fixed",  # stored just as it is
]


def onnx_type(name: str) -> ir.DataType:
    return ir.DataType(DTYPES[name].onnx)


class StreamedTensor(ir.LazyTensor):
    """A tensor given as chunks of its bytes. Tensors with the same `key` are stored once."""

    def __init__(
        self,
        name: str,
        dtype: ir.DataType,
        shape: Sequence[int],
        chunks: Callable[[], Iterable[Tensor]],
        role: Role = "fixed",
        key: str | None = None,
    ) -> None:
        def whole() -> ir.TensorProtocol:  # shape inference reads the tiniest ones
            content = b"".join(map(bytes, map(raw_bytes, chunks())))
            return ir.serde.deserialize_tensor(
                onnx.helper.make_tensor(name, dtype, shape, content, raw=True)
            )

        super().__init__(whole, dtype, ir.Shape(shape), name=name)
        self.chunks, self.role, self.key = chunks, role, key or f"{name}:{dtype}"


class Weight(StreamedTensor):
    """A checkpoint's tensor in fp32. `load` gives it in PyTorch's layout: `[outputs, inputs]`."""

    def __init__(
        self,
        name: str,
        role: Role,
        shape: Sequence[int],
        load: Callable[[], Tensor],
        transposed: bool = False,
        measured_as: str | None = None,
    ) -> None:
        def chunks() -> Iterable[Tensor]:
            return (chunk.float() for chunk in row_chunks(load().T if transposed else load()))

        super().__init__(name, ir.DataType.FLOAT, shape[:: -1 if transposed else 1], chunks, role)
        self.load, self.source_shape = load, tuple(shape)
        self.measured_as = measured_as or name  # whose inputs' sizes guide its quantisation


def converted(tensor: StreamedTensor, precision: str, role: Role | None = None) -> StreamedTensor:
    """`tensor` in another floating-point type."""
    dtype = torch_type(precision)

    def convert(chunk: Tensor) -> Tensor:
        return narrowed_scales(chunk, dtype) if tensor.role == "scales" else chunk.to(dtype)

    return StreamedTensor(
        str(tensor.name),
        onnx_type(precision),
        tensor.shape.numpy(),
        lambda: map(convert, tensor.chunks()),
        role or tensor.role,
    )


def raw_bytes(chunk: Tensor) -> memoryview:
    return chunk.contiguous().view(-1).view(torch.uint8).numpy().data
