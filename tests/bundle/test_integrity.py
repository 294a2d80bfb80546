"""A bundle is one whole model or an error, whatever happens to its files."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import engram_deploy as ed
from engram_deploy.bundle import digests
from engram_deploy.bundle.mapped_file import MappedFile
from engram_deploy.bundle.staging import staged
from tests.conftest import DATA
from tests.small_models import checkpoint, random_ids, scaled
from tests.small_models import config as small_config

IDS = random_ids(1, 12)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Two bundles whose files have equal sizes, each with its logits."""
    folder, found = tmp_path_factory.mktemp("two"), []
    for factor in 1, -1:
        model = scaled(checkpoint(folder / "source"), emb=factor, w2=factor, token_emb=factor)
        options = {"config": small_config(), "tables_on": "host", "verify": False}
        path = ed.export(model, folder / str(factor), **options).path
        found.append((path, ed.load(path, "cpu").logits(IDS)))
    return found


@pytest.fixture
def bundle(two, tmp_path):
    return shutil.copytree(two[0][0], tmp_path / "bundle")


def which(two, model):
    logits = model.logits(IDS)
    (index,) = [i for i, (_, own) in enumerate(two) if np.allclose(logits, own, atol=1e-5)]
    return index


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def replace_with(source, bundle):
    with staged(bundle) as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)


def test_no_flipped_bit_runs(bundle):
    rng = np.random.default_rng(0)
    for file in bundle.iterdir():
        content = file.read_bytes()
        for position in rng.integers(len(content), size=300 if file.suffix == ".json" else 10):
            damaged = bytearray(content)
            damaged[position] ^= 1 << rng.integers(8)
            file.write_bytes(damaged)
            with pytest.raises(ed.BundleError):
                ed.load(bundle, "cpu")
        file.write_bytes(content)
    manifest = bundle / "manifest.json"
    manifest.write_text(manifest.read_text(), newline="\r\n")
    assert ed.load(bundle, "cpu").vocab_size == 11


def test_an_earlier_format_is_checked_too(tmp_path):
    weights = shutil.copytree(DATA / "bundles/format-1", tmp_path / "b") / "model.onnx.data"
    weights.write_bytes(b"\1" + weights.read_bytes()[1:])
    with pytest.raises(ed.BundleError, match=r"model\.onnx\.data is damaged"):
        ed.load(weights.parent, "cpu")


def test_only_the_first_load_reads_an_unchanged_file(tmp_path, monkeypatch):
    checkpoint(tmp_path / "source", {"table_size_targets": {"5": 50_000}})
    weights = ed.export(tmp_path / "source", tmp_path / "b", verify=False).path / "model.onnx.data"
    read, record = [], digests.record_content
    monkeypatch.setattr(digests, "record_content", lambda f: read.append(f.name) or record(f))
    status = weights.stat()
    time.sleep(0.05 if status.st_ctime_ns % 10**9 else 2.1)
    for _ in range(2):
        ed.load(weights.parent, "cpu").close()
    assert read.count(str(weights)) == 1
    with weights.open("rb+") as file:
        file.write(b"\1")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ed.BundleError, match="damaged"):
        ed.load(weights.parent, "cpu")


@pytest.mark.parametrize("leases", [True, False])
@pytest.mark.parametrize("name", ["model.onnx.data", "tables.bin"])
def test_a_copy_over_a_loaded_bundle_is_an_error(two, bundle, name, leases, monkeypatch):
    if not leases:
        monkeypatch.setattr(MappedFile, "_take_lease", lambda self: None)
    model = ed.load(bundle, "cpu")
    shutil.copy(two[0][0] / name, bundle)
    (bundle / name).chmod(0o600)
    assert which(two, model) == 0  # the same bytes again do no harm
    time.sleep(0.02)
    shutil.copy2(two[1][0] / name, bundle)
    for call in lambda: model.logits(IDS), lambda: model.generate(IDS, 2):
        with pytest.raises(ed.BundleError, match=f"{name} was overwritten"):
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
def test_a_writer_waits_for_the_running_step(bundle):
    file, size = (
        ed.load(bundle, "cpu").bundle.mapped("tables.bin"),
        (bundle / "tables.bin").stat().st_size,
    )

    def step():
        writer = subprocess.Popen(["cp", os.devnull, bundle / "tables.bin"])
        with pytest.raises(subprocess.TimeoutExpired):
            writer.wait(0.3)
        return writer, (bundle / "tables.bin").stat().st_size

    writer, size_meanwhile = file.read_by(step)
    assert (size_meanwhile, writer.wait()) == (size, 0)
    with pytest.raises(ed.BundleError, match="overwritten"):
        file.read_by(step)


@contextmanager
def repeating(*actions):
    done, errors = threading.Event(), []

    def repeat(action):
        try:
            while not done.wait(0.02):
                action()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
    try:
        for thread in threads:
            thread.start()
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not errors


def test_loading_during_exports_gives_one_model(two, bundle):
    seen, first = [], ed.load(bundle, "cpu")
    with repeating(
        lambda: replace_with(two[0][0], bundle), lambda: replace_with(two[1][0], bundle)
    ):
        for _ in range(30):
            try:
                seen.append(which(two, ed.load(bundle, "cpu", threads=1)))
            except ed.BundleError as error:
                assert "keeps changing" in str(error)
    assert which(two, first) == 0 and which(two, ed.load(bundle, "cpu")) in (0, 1)


def test_a_load_that_meets_an_export_starts_again(two, bundle, monkeypatch):
    from engram_deploy.runtimes.decoding import runtime

    pending, open_tables = [two[1][0]], runtime.open_host_tables

    def late(opened):  # the graph of the first model has been loaded by now
        for source in [pending.pop()] if pending else []:
            replace_with(source, bundle)
        return open_tables(opened)

    monkeypatch.setattr(runtime, "open_host_tables", late)
    assert which(two, ed.load(bundle, "cpu")) == 1


KILLED = """
import os, shutil, sys
from pathlib import Path
from engram_deploy.bundle.staging import staged

source, root = map(Path, sys.argv[1:])
for folder in root.iterdir():
    if os.fork() == 0:
        left = [int(folder.name)]

        def count(event, arguments):
            left[0] -= event in ("os.rename", "os.remove", "os.rmdir")
            if left[0] < 0:
                os._exit(9)

        with staged(folder / "bundle") as new:
            shutil.copytree(source, new, dirs_exist_ok=True)
            sys.addaudithook(count)
        os._exit(0)
    print(folder.name, os.wait()[1], flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_kill_at_any_moment_leaves_a_whole_bundle(two, tmp_path):
    bundles = [shutil.copytree(two[0][0], tmp_path / f"{step}/bundle") for step in range(40)]
    command = [sys.executable, "-c", KILLED, two[1][0], tmp_path]
    assert "39 0" in subprocess.run(command, capture_output=True, text=True).stdout  # it finished
    found = [which(two, ed.load(bundle, "cpu", threads=1)) for bundle in bundles]
    assert found == sorted(found) and set(found) == {0, 1}
    for bundle in bundles:
        replace_with(two[0][0], bundle)
        assert names_in(bundle) == names_in(two[0][0])


INTERLEAVED = """
import itertools, shutil, sys, threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from engram_deploy.bundle.staging import staged

EVENTS = "open", "os.", "shutil.copystat", "fcntl.flock"
first, second, root = map(Path, sys.argv[1:])
pool, left, other = ThreadPoolExecutor(1), 0, None

def export(source, bundle):
    with staged(bundle) as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)

def pause(event, arguments):
    global left, other
    if event.startswith(EVENTS) and threading.current_thread() is threading.main_thread():
        if (left := left - 1) == 0:
            other = pool.submit(export, second, bundle)
            wait([other], timeout=0.05)  # it may be waiting for this export

sys.addaudithook(pause)
for step in itertools.count(1):
    bundle = shutil.copytree(first, root / str(step) / "bundle")
    left, other = step, None
    export(first, bundle)
    if other is None:
        break
    other.result()
"""


def test_two_exports_both_succeed_wherever_they_meet(two, small, tmp_path):
    """One is paused before each of its file operations in turn, while the other runs."""
    sources = two[0][0], ed.export(small.source, tmp_path / "other", verify=False).path
    assert names_in(sources[0]) != names_in(sources[1])
    subprocess.run([sys.executable, "-c", INTERLEAVED, *sources, tmp_path / "runs"], check=True)

    def content(folder):
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    wholes, runs = list(map(content, sources)), list((tmp_path / "runs").iterdir())
    assert {wholes.index(content(run / "bundle")) for run in runs} == {0, 1}
    assert all(names_in(run) == ["bundle"] for run in runs)


def test_an_export_leaves_a_running_one_alone(two, bundle):
    with staged(bundle) as folder:
        shutil.copytree(two[1][0], folder, dirs_exist_ok=True)
        replace_with(two[0][0], bundle)
    assert which(two, ed.load(bundle, "cpu")) == 1 and names_in(bundle.parent) == ["bundle"]


def test_permissions_stay_as_they_were(small, bundle):
    for file in bundle.iterdir():
        file.chmod(0o600)
    bundle.chmod(0o700)
    ed.export(small.source, bundle, weights="int8", verify=False)
    modes = {path.name: path.stat().st_mode & 0o777 for path in (bundle, *bundle.iterdir())}
    assert modes.pop("bundle") == 0o700 and set(modes.values()) == {0o600}
    assert "importance.safetensors" in modes and "tables.bin" not in modes


def test_only_its_own_engines_are_deleted(small, bundle):
    (bundle / "engines").mkdir()
    for name in "tensorrt-rtx.engine", "mine.plan":
        (bundle / "engines" / name).write_text("built")
    with pytest.raises(ed.ExportError, match=r"engines/mine\.plan"):
        ed.export(small.source, bundle, verify=False)
    (bundle / "engines/mine.plan").rename(bundle.parent / "mine.plan")
    assert not (ed.export(small.source, bundle, verify=False).path / "engines").exists()


@pytest.mark.parametrize("empty", [True, False])
def test_a_mount_point_is_written_from_inside(two, bundle, monkeypatch, empty):
    rename = Path.rename

    def within_one_mount(source, target):
        if (bundle in source.parents) != (bundle in target.parents) or source == bundle:
            raise OSError(18, "Invalid cross-device link")
        return rename(source, target)

    for file in bundle.iterdir() if empty else ():
        file.unlink()
    monkeypatch.setattr(Path, "rename", within_one_mount)
    replace_with(two[1][0], bundle)
    assert which(two, ed.load(bundle, "cpu")) == 1
    assert names_in(bundle) == names_in(two[1][0])
