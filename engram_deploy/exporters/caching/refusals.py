"""Naming the operator that stands in the way of a cache, as the user's code knows it."""

import ast
from collections.abc import Sequence

import onnx_ir as ir

from engram_deploy.errors import ExportError, listing


def refusal(nodes: Sequence[ir.Node], problem: str) -> ExportError:
    names = listing(dict.fromkeys(map(_name, nodes)), 4)
    return ExportError(f"The module cannot decode with a cache: {names} {problem}.")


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
