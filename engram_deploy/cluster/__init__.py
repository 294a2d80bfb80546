"""Copies of a model on Ray: `replicas` runs the genome jobs, and `serving` the server."""

from importlib.util import find_spec

from engram_deploy.errors import BackendError, pip_install

# Ray itself, and a library from each of its two extras, which a plain `pip install ray` lacks.
if not all(map(find_spec, ["ray", "pandas", "aiohttp"])):
    raise BackendError(f"Replicas need Ray, with Data and Serve. Run `{pip_install('ray')}`.")
