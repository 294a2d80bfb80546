"""Naming the operator that stands in the way of a cache, as the user's code knows it."""

import ast
from collections.abc import Sequence

import onnx_ir as ir
from torch import nn

from engram_deploy.errors import ExportError, listing

_CANNOT = "The module cannot decode with a cache"
_RECURRENT = nn.RNNBase, nn.RNNCellBase


def refusal(nodes: Sequence[ir.Node], problem: str) -> ExportError:
    names = listing(dict.fromkeys(map(_name, nodes)), 4)
    return ExportError(f"{_CANNOT}: {names} {problem}.")


def untraceable(module: nn.Module, error: ExportError) -> ExportError:
    """PyTorch's message speaks of symbols, so the likely cause is put before it."""
    from torch._dynamo.exc import UserErrorType  # takes a second, and only a trace needs it

    parts = dict(module.named_modules())
    recurrent = [f"{n} ({type(m).__name__})" for n, m in parts.items() if isinstance(m, _RECURRENT)]
    if recurrent:
        cause = f"the recurrence in {listing(recurrent, 2)} mixes positions"
    elif experts := [name for name in parts if name.rpartition(".")[2] == "experts"]:
        cause = f"it routes tokens to experts ({experts[0]}), which is not supported"
    elif getattr(error.__cause__, "error_type", None) is UserErrorType.CONSTRAINT_VIOLATION:
        cause = (
            "its code needs the length as a fixed number, as do a loop over the tokens (a "
            "recurrence) and a scale that depends on the length"
        )
    else:
        return error
    return ExportError(f"{_CANNOT}: {cause}. {error}")


def _name(node: ir.Node) -> str:
    """The exporter notes each node's PyTorch operator, and the submodules around it."""
    notes = node.metadata_props
    scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
    kinds = ast.literal_eval(notes.get("pkg.torch.onnx.class_hierarchy", "[]"))
    operator = kinds[-1].split(".")[1] if kinds and kinds[-1].startswith("aten.") else node.op_type
    if operator.lower() != node.op_type.lower():
        operator += f" ({node.op_type})"
    path = scopes[-2].removeprefix("module").removeprefix(".") if len(scopes) > 1 else ""
    return f"{operator} in {path or 'its forward'}"
