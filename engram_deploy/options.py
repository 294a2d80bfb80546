"""The choices a user makes at export and at load. Light enough for `--help` to import."""

from typing import Literal

Target = Literal["onnxruntime", "tensorrt"]
Precision = Literal["fp32", "fp16", "bf16"]
BackendName = Literal["auto", "cpu", "cuda", "tensorrt"]
HashKind = Literal["plugin"]
WeightType = Literal["int8", "int4"]
TableType = Literal["fp16", "int8", "int4"]
TablePlace = Literal["device", "host"]
Library = Literal["tensorrt", "tensorrt-rtx"]
Pooling = Literal["mean", "cls"]
