"""An encoder's pass on ONNX Runtime's CUDA provider: what it launches, and nothing else."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import engram_deploy as ed
from engram_deploy.exporters.graph import FLOAT, INT64, Graph
from engram_deploy.exporters.passes.replay import ONLY_LAUNCH, prepare_replay
from engram_deploy.runtimes.backends.cuda import open_cuda_session
from engram_deploy.runtimes.backends.device import DeviceMemory, open_device
from tests.null_cuda.kinds import ENCODERS, STOCK_ENCODERS
from tests.small_models import random_ids

WORK = ("kernel", "copy", "memset")


def one_pass(gpu, model, width, padded, positions=None):
    """The log from the start of a replayed pass to its last launch."""
    ids = random_ids(4, width)
    for _ in range(3):
        gpu.log()
        if padded:
            model.padded_outputs(ids, np.array([width, 1, 5, 9]), positions)
        else:
            model.outputs_at(positions, ids, attention_mask=ids > 1)
    lines = gpu.log()
    first = lines.index("replay")
    last = max(index for index, line in enumerate(lines) if line.startswith("kernel"))
    return lines[first + 1 : last + 1]


@pytest.mark.parametrize("name", [*ENCODERS, *STOCK_ENCODERS])
def test_no_branch_copies_from_the_host_or_waits_for_it(gpu, bundles, name):
    with ed.load(bundles / name, "cuda", self_check=False) as model:
        encoder = model.bundle.manifest.model
        assert encoder.replays and encoder.padded_length
        for width, padded in (32, True), (31, True), (32, False):
            for positions in None, range(3, 4):
                lines = one_pass(gpu, model, width, padded, positions)
                assert not [line for line in lines if not line.startswith(WORK)]


def test_launches_in_a_pass(gpu, bundles):
    """Of a layer with full attention and one with a window, each after a non-causal Engram."""
    with ed.load(bundles / "bert-fp16", "cuda", self_check=False) as model:
        lines = one_pass(gpu, model, 128, padded=True)
    assert len(lines) <= 91
    assert sum("flash_fwd" in line or "attention_kernel" in line for line in lines) == 2


def _every_operator(g, x):
    """Results of `x`, which is `[B, T, 32]`, by the operators that the encoders here lack."""
    op, whole = g.op, g.op.Cast(x, to=INT64)
    unary = "Neg Abs Reciprocal Sqrt Floor Exp Log Sin Cos Erf Tanh Sigmoid Softplus Relu Trilu"
    results = [getattr(op, name)(x) for name in [*unary.split(), "Softmax", "LogSoftmax"]]
    results += [getattr(op, name)(x, 2.5) for name in ("Pow", "Clip", "Min", "Div")]
    results += [op.CumSum(x, 1), op.Tile(x, [1, 2, 1]), op.GatherElements(x, whole, axis=1)]
    results += [op.ReduceSum(x, [1]), op.ReduceMean(x, [-1]), op.ConstantOfShape(op.Shape(x))]
    results += [op.Not(op.Or(op.Less(x, 1.0), op.Equal(x, 2.0))), op.Concat(*[x] * 32, axis=2)]
    results += [op.Split(x, [1] * 32, axis=2, _outputs=32)[0], op.Mul(whole, g.size(x, 1))]
    ones = g.constant(np.ones((32, 32)), np.float32)
    results += [op.RMSNormalization(x, g.constant(np.ones(32), np.float32))]
    results += [g.custom("com.microsoft.FusedMatMul", x, ones, transB=1)]
    return [
        *results,
        g.custom("com.microsoft.QuickGelu", x),
        op.MatMul(x, op.Transpose(x, perm=[0, 2, 1])),
    ]


@pytest.mark.parametrize(
    ("write", "replays"),
    [
        (_every_operator, True),
        (lambda g, x: [g.op.Concat(*[x] * 33, axis=2)], False),
        (lambda g, x: [g.op.Split(x, axis=2, num_outputs=7, _outputs=7)[0]], False),
        (lambda g, x: [g.op.Size(x)], False),
        (lambda g, x: [g.op.Range(0.0, g.op.ReduceSum(x, keepdims=0), 1.0)], False),
    ],
)
def test_export_knows_which_graphs_only_launch(gpu, bundles, tmp_path, write, replays):
    g = Graph()
    for index, value in enumerate(write(g, g.input("x", FLOAT, ["batch", "length", 32]))):
        g.output(g.op.Reshape(g.op.Cast(value, to=FLOAT), [-1]), f"y{index}", [f"size{index}"])
    assert prepare_replay(g) == replays
    ir.save(g.model, tmp_path / "model.onnx")
    device, options = open_device(0), ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    session, memory = (
        open_cuda_session(tmp_path / "model.onnx", device, 1),
        DeviceMemory(device, 1920),
    )
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, (3, 5, 32), memory.address)
    for value in g.main.outputs:
        binding.bind_output(value.name, "cuda")
    with device.current():
        for _ in range(2):
            gpu.log()
            session.run_with_iobinding(binding, options)
    assert all(line.startswith(WORK) for line in gpu.log()) == replays
    if replays:
        paths = [bundles / name / "model.cuda.onnx" for name in [*ENCODERS, *STOCK_ENCODERS]]
        graphs = [g.main, *(ir.load(path).graph for path in paths)]
        assert {node.op_type for graph in graphs for node in graph.all_nodes()} >= ONLY_LAUNCH
