"""Recording in a new bundle the outputs that a GPU backend must repeat before it is used."""

from engram_deploy.bundle import Bundle, record_file
from engram_deploy.bundle.manifest import GRAPH_FILE, PROBE_FILE
from engram_deploy.parity.exact_graph import open_exact
from engram_deploy.progress import progress
from engram_deploy.runtimes.self_check import record_probe


def with_probe(bundle: Bundle, is_verified: bool) -> Bundle:
    """An export that skips verification skips this too, unless no CPU could stand in later."""
    manifest, path = bundle.manifest, bundle.path / PROBE_FILE
    if not is_verified and manifest.options.precision != "bf16":
        return bundle
    with (
        progress("Recording outputs for the self-check"),
        open_exact(bundle, GRAPH_FILE, None) as model,
    ):
        record_probe(model, path)
    files = manifest.files | {PROBE_FILE: record_file(path)}
    bundle = Bundle(bundle.path, manifest.model_copy(update={"files": files}))
    bundle.save_manifest()
    return bundle
