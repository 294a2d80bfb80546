"""Models that the options cannot hold, refused before anything is written."""

from collections.abc import Mapping

from engram_deploy.bundle.manifest import ExportOptions
from engram_deploy.errors import ExportError, listing
from engram_deploy.models.rescaling import FP16_MAX
from engram_deploy.models.spec import EngramSpec

_TENSORRT_ELEMENTS = (1 << 31) - 1  # in one constant


def check_tables_fit(engram: EngramSpec | None, options: ExportOptions) -> None:
    """ONNX Runtime maps a table of any size. A GPU's own memory is checked on loading."""
    if engram is None or options.target != "tensorrt" or options.tables_on == "host":
        return
    if (
        size := max(layer.rows for layer in engram.layers.values()) * engram.d_mem
    ) > _TENSORRT_ELEMENTS:
        raise ExportError(
            f"An Engram table has {size:,} values, and a TensorRT engine holds up to "
            f"{_TENSORRT_ELEMENTS:,} in one. Export with --tables-on host."
        )


def check_has_engram(has_engram: bool, options: ExportOptions) -> None:
    for flag, given in [
        ("--hash plugin", options.hash),
        ("--tables", options.tables),
        ("--tables-on host", options.tables_on == "host"),
    ]:
        if given and not has_engram:
            raise ExportError(f"This model has no Engram layer, so {flag} has nothing to do.")


def check_fp16_range(largest: Mapping[str, float]) -> None:
    if outside := [f"{name} ({size:.3g})" for name, size in largest.items() if size > FP16_MAX]:
        raise ExportError(
            f"fp16 holds values up to {FP16_MAX:,}, which these exceed: {listing(outside)}. "
            "Use bf16 or fp32."
        )
