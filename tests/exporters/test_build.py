"""Real engines, from the real TensorRT-RTX builder. Nothing here can run one."""

import json
import re
import shutil
import signal
import subprocess

import onnx_ir as ir
import pytest

pytest.importorskip("tensorrt_rtx")

import tensorrt_rtx as trt

import engram_deploy as ed
from engram_deploy.checkpoints.demo import save_random_checkpoint
from engram_deploy.runtimes.backends.tensorrt_log import log_for
from tests.conftest import DATA
from tests.null_cuda.kinds import SHAPES
from tests.small_models import checkpoint
from tests.tampering import change_weight, copy_of, editing_graph
from tests.tensorrt_bindings import run_with_tensorrt_bindings


def build(folder, engram=(), precision="fp32", **backbone):
    checkpoint(folder / "source", engram, **backbone)
    ed.export(folder / "source", folder / "b", target="tensorrt", precision=precision, verify=False)
    return ed.build_engine(folder / "b", library="tensorrt-rtx", max_batch=2, max_chunk=32)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_hash_and_attention_are_fused(tmp_path, precision):
    kernels = build(tmp_path, precision=precision, vocab_size=70_000, dim=128).kernels
    hashing = [kernel for kernel in kernels if "[ONNX Layer: hash/" in kernel]
    assert 1 <= len(hashing) <= 2 and "tables/Gather" in hashing[-1]  # the second reads the rows
    if precision != "fp32":
        attention = [kernel for kernel in kernels if "_mha_" in kernel]
        assert len(attention) == 2 and all("/Attention_" in kernel for kernel in attention)


def test_a_step_has_few_kernels_and_attention_reads_only_the_window(tmp_path):
    save_random_checkpoint(SHAPES["dna"], tmp_path / "source")
    ed.export(
        tmp_path / "source", tmp_path / "b", target="tensorrt", precision="fp16", verify=False
    )
    step = ed.build_engine(tmp_path / "b", library="tensorrt-rtx").kernels
    assert len(step) <= 90 and not [k for k in step if re.search("LayerType: (signal|wait)", k)]
    attention = [kernel for kernel in log_for(trt).kernels if "_mha_" in kernel]
    assert len(attention) == 2 * 8  # in prefill and in decode
    for kernel in attention:
        shapes = re.findall(r"Dimensions: (\[.*?\])", kernel)
        # Keys and values have 4 heads, not the queries' 8, and nothing has the cache's length.
        assert shapes.count("[-1,4,-1,64]") >= 2 and "2048" not in "".join(shapes), shapes


@pytest.mark.parametrize(
    ("engram", "backbone"),
    [
        ({"fusion_type": "mlp", "gate_temp": 0.5, "gapped_patterns": ["oXo"]}, {"dim": 24}),
        ({"conv_causal": False, "pad_id": -100}, {"dim": 160}),
        ({"use_conv": False, "ngram_orders": [1], "table_size_targets": {1: 5}}, {"dim": 544}),
        ({"kernel_size": 1}, {"max_seq_len": 7}),
        (None, {"n_kv_heads": 2}),
    ],
)
def test_every_option_and_head_size_builds(tmp_path, engram, backbone):
    assert build(tmp_path, engram, "fp16", **backbone).kernels


def test_the_graph_has_only_what_tensorrt_gets_right(built):
    graph = ir.load(built.bundle / "model.onnx").graph
    assert {node.domain for node in graph} == {""}
    assert not [n.op_type for n in graph if n.op_type.startswith(("Bit", "Mod"))]
    assert all(isinstance(size, int) for value in graph.inputs[5:] for size in value.shape[1:])


def test_the_command_records_the_engine_and_export_replaces_it(cli, built, tmp_path, monkeypatch):
    bundle, flags = copy_of(built.bundle, tmp_path), []
    serialize = trt.Builder.build_serialized_network

    def building(builder, network, config):
        flags.extend(name for name, f in trt.BuilderFlag.__members__.items() if config.get_flag(f))
        return serialize(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", building)
    monkeypatch.delattr(trt.IBuilderConfig, "create_timing_cache")  # as a later release will
    result = cli("build", bundle, "--max-batch", 5, "--library", "tensorrt-rtx", "--json")
    record = json.loads(result.out)["record"]
    assert (record["version"], record["max_batch"]) == (trt.__version__, 5)
    assert "REQUIRE_USER_ALLOCATION" in flags and "TF32" not in flags
    assert "up to 5 rows" in cli("inspect", bundle).out
    assert not list(bundle.glob("engines/*.timing"))
    ed.export(built.source, bundle, target="tensorrt", verify=False)
    assert not (bundle / "engines").exists()


def _edit_record(**changes):
    def edit(bundle):
        path = bundle / "engines/tensorrt-rtx.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def _edit_engine(change):
    def edit(bundle):
        path = bundle / "engines/tensorrt-rtx.engine"
        path.write_bytes(change(path.read_bytes()))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda bundle: change_weight(bundle, "norm.weight", lambda w: w + 1), "stale"),
        (_edit_record(version="0.9"), "built for 0.9"),
        (_edit_record(platform="Windows AMD64"), "built for Windows"),
        (_edit_record(max_batch=None), "damaged"),
        (_edit_engine(lambda content: content[:1000]), "truncated"),
        (_edit_engine(lambda content: content[::-1]), "digest"),
    ],
)
def test_a_bad_engine_says_to_rebuild(built, tmp_path, damage, message):
    bundle = copy_of(built.bundle, tmp_path)
    damage(bundle)
    with pytest.raises(ed.BundleError, match=f"{message}.*Rebuild"):
        ed.load(bundle, "tensorrt")
    assert ed.load(bundle, "cpu").generate([[1]], 1)


def test_parser_errors_are_shown_and_keep_the_old_engine(built, tmp_path):
    bundle = copy_of(built.bundle, tmp_path)
    with editing_graph(bundle) as graph:
        next(node for node in graph if node.name.startswith("hash/Sub")).op_type = "BitwiseXor"
    with pytest.raises(ed.BackendError, match="BitwiseXor"):
        ed.build_engine(bundle, library="tensorrt-rtx")
    name = "engines/tensorrt-rtx.engine"
    assert (bundle / name).read_bytes() == (built.bundle / name).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_build_and_keeps_the_old_engine(
    cli, built, tmp_path, monkeypatch, number
):
    bundle, logger, sent = copy_of(built.bundle, tmp_path), type(log_for(trt).logger), []
    log, serialize = logger.log, trt.Builder.build_serialized_network

    def signalling(*arguments):  # from inside the logger, whose exceptions TensorRT swallows
        if not sent:
            sent.append(number)
            signal.raise_signal(number)
        log(*arguments)

    def building(*arguments):
        monkeypatch.setattr(logger, "log", signalling)
        return serialize(*arguments)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", building)
    result = cli("build", bundle, "--library", "tensorrt-rtx", "--max-batch", 5)
    assert sent and (result.status, result.out) == (128 + number, "")
    for path in (built.bundle / "engines").iterdir():
        assert (bundle / "engines" / path.name).read_bytes() == path.read_bytes()


def test_an_engine_for_turing(cli, built, tmp_path):
    options = {"target": "tensorrt", "precision": "fp16", "tables": "int8", "verify": False}
    bundle = ed.export(built.source, tmp_path / "b", **options).path
    result = cli("build", bundle, "--library", "tensorrt-rtx", "--turing")
    assert result.status == 0 and "for Turing" in result.out
    result = cli("build", built.bundle, "--library", "tensorrt-rtx", "--turing")
    assert result.status == 2 and "--precision fp16" in result.err


def test_an_input_that_the_parser_drops_is_fatal(small, tmp_path):
    options = {"target": "tensorrt", "precision": "fp16", "verify": False}
    bundle = ed.export(small.source, tmp_path / "b", **options).path
    with editing_graph(bundle) as graph:
        graph.inputs.append(ir.val("filled", ir.DataType.INT64, ["batch"]))
        attention = next(node for node in graph if node.op_type == "Attention")
        attention.resize_inputs(7)
        attention.replace_input_with(6, graph.inputs[-1])
    with pytest.raises(ed.BackendError, match=r"unused input.*filled"):
        ed.build_engine(bundle, library="tensorrt-rtx")


def test_a_plugin_bundle_is_checked_without_the_plugin_and_refused_by_rtx(cli, small, tmp_path):
    bundle = tmp_path / "b"
    result = cli("export", small.source, "-o", bundle, "--target", "tensorrt", "--hash", "plugin")
    assert "Unverified: only TensorRT runs the plugin" in result.out and "passed" in result.out
    assert "NgramHash" in {node.op_type for node in ir.load(bundle / "model.onnx").graph}
    result = cli("build", bundle, "--library", "tensorrt-rtx")
    assert result.status == 2 and "cannot load plugins" in result.err
    assert "--target tensorrt" in cli("export", small.source, "-o", bundle, "--hash", "plugin").err


def test_a_bundle_of_format_1_still_builds(tmp_path):
    bundle = copy_of(DATA / "bundles/format-1-tensorrt", tmp_path)
    assert ed.build_engine(bundle, library="tensorrt-rtx").kernels


def test_refusals(cli, small, built, tmp_path):
    assert "--target tensorrt" in cli("build", small.bundle).err
    assert "max_batch" in cli("build", built.bundle, "--max-batch", 0).err
    bundle = shutil.copytree(built.bundle, tmp_path / "b")
    with (bundle / "model.onnx.data").open("rb+") as file:
        file.write(b"changed")
    assert "digest" in cli("build", bundle, "--library", "tensorrt-rtx").err


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_builder_that_cannot_start_is_a_backend_error(tmp_path, monkeypatch):
    source = "void *createInferBuilder_INTERNAL(void) { return 0; }"  # as without a driver
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "refusing.so"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "refusing.so"))
    script = """
import pytest
from engram_deploy import BackendError
from engram_deploy.exporters.engines.builder import compile_engine
with pytest.raises(BackendError, match="could not start its builder"):
    compile_engine(tensorrt, None, [], b"", False, bool)
"""
    run_with_tensorrt_bindings(script, tmp_path)


def test_tensorrt_11_has_every_name_that_the_builder_uses(tmp_path):
    script = """
import inspect, re
from engram_deploy.exporters.engines import builder as engine_builder
source = inspect.getsource(engine_builder)
source = source.replace(inspect.getsource(engine_builder._configure_rtx), "")  # for RTX alone
owners = {"builder": "Builder", "network": "INetworkDefinition", "parser": "OnnxParser",
          "config": "IBuilderConfig", "profile": "IOptimizationProfile", "cache": "ITimingCache",
          "tensor": "ITensor", "layer": "IAttentionInputLayer", "attention": "IAttention"}
found = re.findall(rf"\\b({'|'.join(owners)})\\.(\\w+)", source)
paths = [f"{owners[owner]}.{name}" for owner, name in found]
paths += re.findall(r"trt\\.([\\w.]+)", source)
assert len(paths) > 30
for path in paths:
    value = tensorrt
    for name in path.split("."):
        value = getattr(value, name)
"""
    run_with_tensorrt_bindings(script, tmp_path)
