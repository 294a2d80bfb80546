"""One trace for several exports. It takes most of an export's time, and no option changes it."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from engram_deploy.exporters.caching import writer as decoder_writer
from engram_deploy.exporters.tracing import writer as encoder_writer
from engram_deploy.exporters.tracing.trace import trace

_TRACES = {}


@contextmanager
def traced_once(name):
    """All exports under one `name` must be of equal modules, with the same example."""

    def shared(example, layers, length):
        if (name, length) not in _TRACES:
            _TRACES[name, length] = trace(example, layers, length)
        return replace(found := _TRACES[name, length], model=found.model.clone())

    with pytest.MonkeyPatch.context() as patch:
        for writer in decoder_writer, encoder_writer:
            patch.setattr(writer, "trace", shared)
        yield
