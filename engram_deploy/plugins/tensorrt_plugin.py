"""The hash as a TensorRT plugin. Its PTX is embedded in the engine, which then needs no Python.

Importing this module registers the plugin. TensorRT reads the annotations below to do so.
"""

import tensorrt.plugin as trtp

from engram_deploy.plugins import PLUGIN_NAME, PLUGIN_NAMESPACE
from engram_deploy.plugins.kernel import BLOCK_SIZE, KERNEL_NAME

_PLUGIN_ID = f"{PLUGIN_NAMESPACE}::{PLUGIN_NAME}"
_ptx = b""


def embed(ptx: bytes) -> None:
    """Sets the kernel for the next build. It is compiled first, so that errors stay readable."""
    global _ptx
    _ptx = ptx


@trtp.register(_PLUGIN_ID)
def describe(
    ids: trtp.TensorDesc,
    multipliers: trtp.TensorDesc,
    primes: trtp.TensorDesc,
    offsets: trtp.TensorDesc,
) -> tuple[trtp.TensorDesc]:
    length = ids.shape_expr[1] - multipliers.shape_expr[0] + 1
    shape = (ids.shape_expr[0], length, multipliers.shape_expr[1])
    return (trtp.from_shape_expr(shape, ids.dtype),)


@trtp.aot_impl(_PLUGIN_ID)
def implement(
    ids: trtp.TensorDesc,
    multipliers: trtp.TensorDesc,
    primes: trtp.TensorDesc,
    offsets: trtp.TensorDesc,
    outputs: tuple[trtp.TensorDesc],
    tactic: int,
) -> tuple[str, bytes, trtp.KernelLaunchParams, trtp.SymIntExprs]:
    batch, span, heads = ids.shape_expr[0], multipliers.shape_expr[0], multipliers.shape_expr[1]
    length = ids.shape_expr[1] - span + 1
    launch = trtp.KernelLaunchParams()
    launch.grid_x = trtp.cdiv(batch * length * heads, BLOCK_SIZE)
    launch.block_x = BLOCK_SIZE
    launch.shared_mem = 0
    sizes = trtp.SymIntExprs(4)
    for index, size in enumerate((batch, length, span, heads)):
        sizes[index] = trtp.SymInt32(size)
    return KERNEL_NAME, _ptx, launch, sizes
