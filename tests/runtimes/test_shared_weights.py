import subprocess
import sys

import numpy as np
import psutil
import pytest

import engram_deploy as ed
from tests.small_models import checkpoint, random_ids

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counts")
HOLD = """
import sys, warnings, engram_deploy as ed
warnings.filterwarnings("ignore", "This bundle has never been verified")
model = ed.load(sys.argv[1], "cpu", 1, share_weights=sys.argv[2] == "True")
print(model.generate([[1, 2]], 8), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def copies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: list(tmp_path.glob("cache/engram-deploy/shared-weights/*"))


def holder(bundle, share):
    command = [sys.executable, "-W", "error", "-c", HOLD, str(bundle), str(share)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_processes_that_start_together_hold_one_copy_and_leave_none(tmp_path, copies):
    checkpoint(tmp_path / "source", dim=512, hidden_dim=4096)
    bundle = ed.export(tmp_path / "source", tmp_path / "b", verify=False)
    with holder(bundle.path, False) as alone, holder(bundle.path, True) as first:
        with holder(bundle.path, True) as second:
            processes = alone, first, second
            assert len({process.stdout.readline() for process in processes}) == 1
            own, *shared = (psutil.Process(p.pid).memory_full_info().uss for p in processes)
            assert own - max(shared) > 0.75 * bundle.size
        assert len(copies()) == 1
    assert not copies()


def test_a_killed_process_leaves_its_copy_only_until_the_next_load(small, exported, copies):
    with holder(small.bundle, True) as process:
        assert process.stdout.readline()
        process.kill()
    assert len(copies()) == 1
    with ed.load(exported.bundle, "cpu", share_weights=True):
        assert len(copies()) == 1
    assert not copies()


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fp16"}, {"weights": "int8"}, {"weights": "int4", "tables": "int4"}],
)
@pytest.mark.parametrize("hidden_dim", [256, 267])  # odd sizes leave a saved matrix unaligned
@pytest.mark.filterwarnings("error:.*its own copy of the weights")
def test_results_have_the_same_bits(tmp_path, copies, options, hidden_dim):
    checkpoint(tmp_path / "source", dim=96, hidden_dim=hidden_dim, vocab_size=391)
    ed.export(tmp_path / "source", tmp_path / "b", verify=False, **options)
    ids = random_ids(2, 20, vocab=391)
    with ed.load(tmp_path / "b", "cpu", share_weights=True) as shared:
        np.testing.assert_array_equal(
            shared.logits(ids), ed.load(tmp_path / "b", "cpu").logits(ids)
        )
        assert len(copies()) == 1


def test_with_no_cache_folder_it_says_so_and_still_runs(small, tmp_path, copies):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="its own copy of the weights"):
        assert ed.load(small.bundle, "cpu", share_weights=True).generate([[1]], 2)
