"""The hub's real client, against a server on loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

import engram_deploy as ed
from engram_deploy.checkpoints import read_checkpoint
from tests.huggingface_models import save_model

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        server.requests.append(self.path)
        is_api = parts[0] == "api"
        _, name, kind, *rest = parts[2:] if is_api else parts
        commit = COMMITS.get(rest[0], rest[0])
        if name == "gated" and not is_api:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if name == "absent" or commit not in server.files:
            code = "RepoNotFound" if name == "absent" else "RevisionNotFound"
            return self.answer(404, b"", {"X-Error-Code": code})
        files = server.files[commit]
        if kind == "resolve":
            content = files["/".join(rest[1:])]
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
            return self.answer(200, content, headers)
        tree = [
            {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
            for n, c in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.answer(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.files = [], {}
    for commit, layers in zip(COMMITS.values(), (2, 1), strict=True):
        model = save_model(folder := tmp_path / commit, num_hidden_layers=layers)
        (folder / "model.safetensors").unlink()
        model.save_pretrained(folder, max_shard_size="50KB")
        unused = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin"], b"unused")
        server.files[commit] = {p.name: p.read_bytes() for p in folder.iterdir()} | unused
    address = f"http://127.0.0.1:{server.server_port}"
    api = huggingface_hub.HfApi(endpoint=address, token=False)
    download = partial(huggingface_hub.snapshot_download, endpoint=address, token=False)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", partial(download, cache_dir=tmp_path / "cache")
    )
    monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
    assets = partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", assets)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_revision_brings_only_the_weights_that_are_used(cli, hub):
    assert read_checkpoint("owner/model").spec.n_layers == 2
    assert cli("export", "owner/model", "--revision", "v1", "-o", "b").status == 0
    assert ed.load("b", "cpu").spec.n_layers == 1
    assert cli("verify", "b", "--source", "owner/model", "--revision", "v1").status == 0
    assert not [path for path in hub.requests if "consolidated" in path or ".bin" in path]


def test_a_timeout_of_years_still_downloads(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 2**31)
    assert read_checkpoint("owner/model").spec.n_layers == 2


def test_an_unsupported_model_is_refused_before_its_weights_come(hub):
    hub.files[COMMITS["main"]]["config.json"] = b'{"model_type": "gemma"}'
    with pytest.raises(ed.CheckpointError, match="gemma"):
        read_checkpoint("owner/model")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("owner/gated", None, "is gated.*hf auth login"),
        ("owner/absent", None, "^owner/absent does not exist as a local path"),
        ("owner/model", "v9", "no revision 'v9'"),
        (".", "v1", "--revision is for a Hugging Face id"),
    ],
)
def test_errors_name_the_cause(hub, source, revision, message):
    with pytest.raises(ed.CheckpointError, match=message):
        read_checkpoint(source, revision=revision)


@pytest.mark.parametrize("typo", ["runs/typo", "nowhere/model.pt", "typo", "a/b/c", "run/best"])
@pytest.mark.parametrize("keyword", ["source", "adapter", "config"])
def test_a_mistyped_path_is_reported_before_the_hub_is_asked(hub, tmp_path, typo, keyword):
    (tmp_path / "runs/best").mkdir(parents=True)
    with pytest.raises(ed.CheckpointError, match=f"{typo}.*(does not exist|No such file)"):
        read_checkpoint(**{"source": "owner/model", keyword: typo})
    assert not hub.requests


def publish(hub, bundle, revision="main"):
    files = {str(p.relative_to(bundle)): p.read_bytes() for p in bundle.rglob("*") if p.is_file()}
    hub.files[COMMITS[revision]] = files


def test_a_bundle_is_taken_by_its_id(cli, hub, small):
    publish(hub, small.bundle, "v1")
    with ed.load("owner/model@v1", "cpu") as fetched, ed.load(small.bundle, "cpu") as local:
        assert (fetched.logits([[1, 2, 3]]) == local.logits([[1, 2, 3]])).all()
    assert cli("inspect", "owner/model@v1").status == 0
    assert cli("verify", "owner/model@v1", "--source", small.source).status == 0
    generate = "generate", "--prompt", "ACGT"
    assert cli(*generate, "owner/model@v1").out == cli(*generate, small.bundle).out != ""
    hub.shutdown()
    hub.server_close()
    assert cli(*generate, "owner/model@v1").status == 0  # from the cache


@pytest.mark.parametrize("fetcher", ["load", "hf download", "an interrupted download"])
@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE", "unreachable"])
def test_a_cached_bundle_loads_without_the_hub(hub, built, monkeypatch, fetcher, outage):
    publish(hub, built.bundle)
    whole = fetcher != "an interrupted download"
    if fetcher == "load":
        ed.load("owner/model", "cpu").close()
    else:
        huggingface_hub.snapshot_download("owner/model", ignore_patterns=[] if whole else "*.data")
    hub.requests.clear()
    if outage == "unreachable":
        hub.shutdown()
        hub.server_close()
    else:
        monkeypatch.setattr(huggingface_hub.constants, outage, True)  # as its variable does
    if whole:
        with ed.load("owner/model", "cpu") as cached, ed.load(built.bundle, "cpu") as local:
            assert (cached.logits([[1, 2, 3]]) == local.logits([[1, 2, 3]])).all()
            assert not (cached.bundle.path / "engines").exists()
    else:
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client retries for 23 s
        with pytest.raises(ed.BundleError, match="cannot be downloaded"):
            ed.load("owner/model", "cpu")
    assert not hub.requests


def test_an_engine_is_never_downloaded(hub, built):
    publish(hub, built.bundle)
    with pytest.raises(ed.BackendError, match="no engine yet"):
        ed.load("owner/model", "tensorrt")
    assert not [path for path in hub.requests if "engines" in path]


@pytest.mark.parametrize(
    ("bundle", "message", "asks"),
    [
        ("owner/model", "not a bundle.*engram-deploy export owner/model", True),
        ("owner/absent", "^owner/absent does not exist as a local path", True),
        ("owner/model@v9", "no revision 'v9'", True),
        ("./owner/model", "no bundle at", False),
        ("runs/typo", "no bundle at", False),
        ("run/best", "no bundle at", False),
    ],
)
def test_what_is_no_bundle_is_refused_with_no_weights_fetched(hub, tmp_path, bundle, message, asks):
    (tmp_path / "runs/best").mkdir(parents=True)
    with pytest.raises(ed.BundleError, match=message):
        ed.load(bundle)
    assert bool(hub.requests) == asks
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
