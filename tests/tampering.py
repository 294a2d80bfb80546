"""Plants faults in a bundle as a buggy exporter would: the manifest agrees with the files."""

import json
import shutil
from contextlib import contextmanager

import onnx_ir as ir

from engram_deploy.bundle import record_file
from engram_deploy.bundle.digests import manifest_digest


def copy_of(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@contextmanager
def editing_manifest(bundle):
    fields = json.loads((bundle / "manifest.json").read_text())
    yield fields
    if "digest" in fields:
        fields["digest"] = manifest_digest(fields)
    (bundle / "manifest.json").write_text(json.dumps(fields))


def reseal(bundle):
    with editing_manifest(bundle) as fields:
        fields["files"] = {n: record_file(bundle / n).model_dump() for n in fields["files"]}


@contextmanager
def editing_graph(bundle, name="model.onnx"):
    model = ir.load(bundle / name)
    yield model.graph
    ir.save(model, bundle / name)
    reseal(bundle)


def change_weight(bundle, name, change):
    """Overwrites an external tensor with `change(tensor)`."""
    tensor = ir.load(bundle / "model.onnx").graph.initializers[name].const_value
    values = change(tensor.numpy().copy()).astype(tensor.dtype.numpy())
    tensor.release()
    with (bundle / tensor.location).open("rb+") as file:
        file.seek(tensor.offset)
        file.write(values.tobytes())
    reseal(bundle)
