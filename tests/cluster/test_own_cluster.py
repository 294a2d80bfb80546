"""On a cluster that was there before. The tests' process starts it, and stays connected."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import ray
from ray import serve

import engram_deploy as ed
from engram_deploy.bundle import Bundle
from engram_deploy.cluster.connection import connected
from engram_deploy.cluster.proxy import LOGGING, proxy_at
from engram_deploy.cluster.replicas import Replicas
from engram_deploy.cluster.source import Source
from tests.cluster.processes import DECODER, descendants
from tests.conftest import DATA
from tests.genomics.genomes import GENOME, write_fasta
from tests.server.servers import NAME, Served, command, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


@pytest.fixture(scope="module")
def address():
    """Commands that are run meanwhile inherit its token. Ray takes the GPUs on trust."""
    with patch.object(ray, "init", partial(ray.init, num_gpus=2)), connected(None):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def encoder(tmp_path):
    """A masked model whose tokens are labels too, and so can do every job."""
    bundle = Bundle.open(shutil.copytree(DATA / "bundles/format-4-encoder", tmp_path / "bundle"))
    model = bundle.manifest.model
    head = model.head.model_copy(update={"labels": tuple(map(str, range(model.vocab_size)))})
    changed = bundle.manifest.model_copy(update={"model": model.model_copy(update={"head": head})})
    replace(bundle, manifest=changed).save_manifest()
    return bundle.path


def test_each_job_gives_the_local_bytes(cli, address, encoder, tmp_path, monkeypatch):
    records = {f"r{i}": GENOME["chrM"][i : i + i % 70] for i in range(0, 100, 9)}
    fasta, genome = write_fasta(tmp_path / "r.fa", records), write_fasta(tmp_path / "g.fa", GENOME)
    bases = GENOME["chrM"]
    sites = "".join(f"chrM\t{i + 1}\t{bases[i]}\tA,C,<DEL>\n" for i in range(0, 1500, 8))
    (table := tmp_path / "v.tsv").write_text(sites)
    out = tmp_path / "out.parquet"
    jobs = [
        ("score", fasta, "--json", "--window", 20),
        ("predict", fasta, "--json"),
        ("variants", table, "--reference", genome, "--json"),
        ("embed", fasta, "-o", out),
    ]

    def outcome(job, *options):
        out.write_bytes(b"")
        result = cli(job[0], encoder, *job[1:], *options)
        said = [line for line in result.err.splitlines() if line.startswith("warning")]
        assert result.status == 0 and (result.out or out.read_bytes()), result.err
        return result.out, said, out.read_bytes()

    with Replicas(encoder, 2) as replicas:
        wait_until(lambda: not ray.available_resources().get("GPU"))
        # The commands share these, since it takes seconds to start more.
        monkeypatch.setattr(
            "engram_deploy.cluster.replicas.Replicas", lambda *_: nullcontext(replicas)
        )
        for job in jobs:
            assert outcome(job, "--replicas", 2) == outcome(job, "--threads", 1)

        with pytest.raises(ed.InputError) as local, ed.load(encoder, "cpu", 1) as model:
            model.logits([[-1]])
        results = replicas.map(ed.Model.logits, [("good", [[1]]), ("bad", [[-1]])])
        assert next(results)[0] == "good"
        with pytest.raises(ed.InputError) as remote:
            next(results)
        assert type(remote.value) is ed.InputError and remote.value.args == local.value.args

        # The reader is ahead of the results, but its error must not overtake them.
        results = replicas.map(ed.Model.logits, ((n, [[1 // n]]) for n in (2, 1, 0)))
        assert [next(results)[0], next(results)[0]] == [2, 1]
        with pytest.raises(ZeroDivisionError):
            next(results)

        # Ray Data cannot repeat the stage that reads the calls.
        expected, results = (
            list(ed.score(replicas, fasta, window=20)),
            ed.score(replicas, fasta, window=20),
        )
        first = next(results)
        (reader,) = descendants(title="ray::MapBatches")
        reader.kill()
        assert [first, *results] == expected


def test_a_node_with_another_bundle_is_refused(encoder):
    source, _ = Source.find(encoder)
    assert source.folder() == encoder
    shutil.rmtree(encoder)
    with pytest.raises(ed.BundleError, match="Every node needs the bundle"):
        source.folder()
    shutil.copytree(DECODER, encoder)
    with pytest.raises(ed.BundleError, match="not the bundle that this command started with"):
        source.folder()


def test_more_replicas_than_fit_are_refused(cli, address):
    result = cli("score", DECODER, "-", "--replicas", 4000)
    assert result.status == 2 and "of the 4,000 replicas" in result.err


def test_no_one_joins_without_the_token(address):
    line = [sys.executable, "-m", "engram_deploy", "score", DECODER, "-", "--replicas", "1"]
    result = subprocess.run(
        [*line, "--ray-address", address],
        env=os.environ | {"RAY_AUTH_TOKEN": "another"},
        capture_output=True,
        text=True,
        input="",
    )
    assert result.returncode == 2
    assert result.stderr.startswith(f"error: The Ray cluster at {address} needs its token.")


def test_serving_leaves_the_cluster_as_it_was(cli, address):
    @serve.deployment(autoscaling_config={"min_replicas": 0}, logging_config=LOGGING)
    class Other:
        pass

    with proxy_at("127.0.0.1", 0, shared=False) as port:
        serve.run(Other.bind(), name="other", route_prefix="/other")
        with (
            pytest.raises(ed.BackendError, match=f"already listens on 127.0.0.1, port {port}"),
            proxy_at("localhost", port, shared=True),
        ):
            pass
        options = "--name", NAME, "--replicas", 1, "--ray-address", address
        with command(DECODER, *options) as (server, announced):
            assert announced == port
            wait_until(lambda: ray.available_resources().get("GPU") == 1)
            assert Served(port).complete("ACGT", max_tokens=3, temperature=0).choices[0].text
            with (
                pytest.raises(ed.BackendError, match="already has the route /"),
                proxy_at("127.0.0.1", port, shared=True),
            ):
                pass
            server.terminate()
            assert server.wait() == 0
        refused = cli("serve", DECODER, "--replicas", 1, "--port", 0, "--backend", "tensorrt")
        local = cli("serve", DECODER, "--port", 0, "--backend", "tensorrt")
        assert refused.status == local.status == 2
        assert refused.err.splitlines()[-1] == local.err.splitlines()[-1]
        wait_until(lambda: len(serve.status().applications) == 1)
        assert list(serve.status().applications) == ["other"]
