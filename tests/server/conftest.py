import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import engram_deploy as ed
from engram_deploy.runtimes.decoding.scheduler import Scheduler
from tests.huggingface_models import save_model
from tests.server.servers import serving

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "<s>{{ speaker | default('assistant') }}:"
)


@dataclass
class Chatty:
    bundle: Path
    reference: torch.nn.Module
    model: ed.Model


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A model of bytes with a chat template, loaded apart from any server."""
    folder = tmp_path_factory.mktemp("chatty")
    reference = save_model(folder / "source").requires_grad_(False)
    (folder / "source/chat_template.jinja").write_text(TEMPLATE)
    ed.export(folder / "source", folder / "bundle", verify=False)
    with ed.load(folder / "bundle", "cpu", threads=1) as model:
        yield Chatty(folder / "bundle", reference, model)


@pytest.fixture(scope="module")
def served(chatty):
    with serving(chatty.bundle) as server:
        yield server


@pytest.fixture
def turnstile(monkeypatch):
    """Each step of any scheduler waits for a `release`, until `open` is called."""

    class Turnstile(threading.Semaphore):
        steps = 0

        def open(self):
            self.release(10**4)

    gate, step = Turnstile(0), Scheduler.step

    def waiting(scheduler):
        assert gate.acquire(timeout=60)
        step(scheduler)
        gate.steps += 1

    monkeypatch.setattr(Scheduler, "step", waiting)
    yield gate
    gate.open()
