"""Tests that need a GPU. Each imports only its own library, and skips with a reason without it."""

import pytest

from engram_deploy.runtimes.backends.device import gpu_problem, open_device


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # where passes are remembered
    if problem := gpu_problem():
        pytest.skip(problem)
    return open_device(0)
