"""ONNX Runtime's real CUDA provider, launching nothing. No output means anything."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import engram_deploy as ed
from engram_deploy.bundle.ports import HIDDEN
from engram_deploy.runtimes.backends import cuda
from engram_deploy.runtimes.backends.device import open_device
from engram_deploy.runtimes.batching import LogProbabilities, Mean
from tests.conftest import DATA
from tests.null_cuda.count import acquisitions, decode_step, repeated_generate
from tests.null_cuda.kinds import DECODERS, ENCODERS, STATELESS, TRACED
from tests.null_cuda.library import moved
from tests.runtimes.test_pipeline import rows_of
from tests.small_models import random_ids

RELEASED = [
    "format-5-traced",
    "format-1-host-int4",
    "format-1-tensorrt",
    *(f"format-{n}" for n in range(1, 8)),
]


@pytest.fixture(params=[*DECODERS, *TRACED, "branches", *RELEASED])
def model(request, bundles):
    """Loading fails if any compute would fall to the CPU."""
    folder = DATA / "bundles" if request.param in RELEASED else bundles
    with ed.load(folder / request.param, "cuda", self_check=False) as loaded:
        yield loaded


def test_steps_replay_from_any_thread_and_allocate_nothing(gpu, model):
    def play(batch):
        for row in range(3):
            batch.rewind(row, 0)
        batch.feed([[1] * 20, [2], [3] * 19])
        batch.feed_all([[1, 2], [2, 3], [1]])
        return [batch.feed([[1], [2], [3]]) for _ in range(3)]

    with model.batch(3) as batch, ThreadPoolExecutor(1) as pool:
        play(batch)
        gpu.log()
        pool.submit(play, batch).result()
        lines = gpu.log()
    assert not acquisitions(lines)
    assert lines.count("replay") >= 4
    step = lines[len(lines) - lines[::-1].index("replay") :]
    assert len(moved(step, "download")) == step.count("wait") == 1
    assert len(moved(step, "upload")) == 1 or model.bundle.manifest.format_version == 1


def test_a_repeated_generate_captures_and_allocates_nothing(gpu, model):
    # No kernel writes the logits. The host takes the larger bias, and the device the others.
    for options in (
        {"logit_bias": {0: 1e6}},
        {"logit_bias": {0: 9}, "speculate": False},  # which guesses pay is found by timing
        {"logit_bias": {0: 9}, "speculate": False, "top_k": 1},
    ):
        lines = repeated_generate(gpu, model, **options)
        assert "replay" in lines and not acquisitions(lines)


def test_a_repeated_job_replays_its_steps_and_moves_only_results(gpu, model):
    rows = rows_of([(0, [n]) for n in range(20, 300, 7)] + [(100, [9, 20, 8])])
    rows = [row._replace(ids=row.ids % 4, targets=row.targets[:, :1] % 4) for row in rows]
    if model.max_length < 300:  # the released bundles are tiny
        rows = [rows[0]] * 9
    for result in [LogProbabilities(), Mean(HIDDEN)][: 1 + ("pool" in model.tails)]:
        for _ in range(2):
            gpu.log()
            assert len(list(model.run_rows(rows, result))) == len(rows)
        lines = gpu.log()
        assert not acquisitions(lines)
        assert lines.count("replay") == lines.count("wait") < len(rows) // 2
        if model.tails:
            assert sum(moved(lines, "download")) < 2 * len(rows) * 4 * 320


@pytest.mark.parametrize("backend", ["cuda", "auto"])
@pytest.mark.parametrize("name", ["fp16", "bf16", "bert-fp32"])
def test_a_gpu_that_computes_nothing_fails_its_self_check(
    bundles, tmp_path, monkeypatch, name, backend
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = "those recorded at export" if name == "bf16" else "the CPU's"
    with pytest.raises(ed.BackendError, match=f"cuda backend failed its self-check.*{source}"):
        ed.load(bundles / name, backend)


@pytest.mark.parametrize("name", STATELESS)
def test_a_model_that_cannot_decode_runs(gpu, bundles, name):
    with ed.load(bundles / name, "cuda", self_check=False) as model:
        assert model.logits(random_ids(2, 30)).shape == (2, 30, 11)
    kernels = [line.lower() for line in gpu.log() if line.startswith("kernel")]
    assert len(kernels) > 30
    if name in ENCODERS:  # one fused kernel for each layer, and none that holds the scores
        assert sum("flash_fwd" in line or "attention_kernel" in line for line in kernels) == 2
        assert not [line for line in kernels if "softmax" in line]


@pytest.mark.parametrize(("name", "most"), [("dna", 140), ("smollm2", 360)])
def test_launches_in_a_decode_step(gpu, bundles, name, most):
    step = decode_step(gpu, bundles / name, 1)
    assert len(step) <= most
    if name == "dna":  # XQA has no kernel for SmolLM2's three heads to a key
        assert sum("kernel_mha" in line for line in step) == 8


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 50, "top_p": 0.9, "logprobs": True}, {"repetition_penalty": 1.1}]
)
def test_a_token_costs_a_few_pinned_bytes_whatever_the_vocabulary(gpu, bundles, options):
    with ed.load(bundles / "smollm2", "cuda", self_check=False) as model:
        gpu.log()
        model.generate([[1, 2]], 9, stop_ids=[], **options)
    lines = gpu.log()
    first, *others = moved(lines, "download")
    if "repetition_penalty" in options:  # the host chooses, among the largest logits
        assert [first, *others] == [1552] * 9
    else:
        assert first == 1552 and len(others) == 1 and others[0] < 1552
    assert not [line for line in lines[lines.index("replay") :] if "pageable" in line]


@pytest.mark.parametrize(
    "name", ["fp16-int8", "bf16-int4", "tensorrt-fp16-int4", "tensorrt-bf16-int8"]
)
def test_a_quantised_matrix_is_never_expanded(gpu, bundles, name):
    step = decode_step(gpu, bundles / name, 32)
    assert not [line for line in step if "Dequantize" in line]
    assert sum("fpaintb" in line.lower().replace("_", "") for line in step) == 11


def test_a_quantised_tensorrt_bundle_stays_small_on_the_device(gpu, bundles):
    with ed.load(bundles / "tensorrt-fp16-int4", "cuda", self_check=False):
        quantised = gpu.live_bytes
    with ed.load(bundles / "fp16", "cuda", self_check=False):
        assert quantised < 0.75 * gpu.live_bytes


def test_compute_that_would_fall_to_the_cpu_is_refused(bundles):
    with pytest.raises(ed.BackendError, match="no CUDA kernel for GroupQueryAttention"):
        cuda.open_cuda_session(bundles / "fp32/model.onnx", open_device(0), 1)


def test_settings_and_device_choice(bundles):
    device = open_device(1)
    session = cuda.open_cuda_session(bundles / "fp16/model.cuda.onnx", device, 1)
    options = session.get_provider_options()[cuda.PROVIDER]
    assert (options["device_id"], options["use_tf32"]) == ("1", "0")
    with pytest.raises(ed.BackendError, match="no GPU 2"):
        ed.load(bundles / "fp16", device=2)


def test_the_stand_in_refuses_what_cuda_would(gpu):
    device = open_device(0)
    with device.current():
        with pytest.raises(ed.BackendError, match="CAPTURE_UNSUPPORTED"):
            device.capture(device.synchronize)
        with pytest.raises(ed.BackendError, match="NOT_SUPPORTED"):
            device.call("cuMemAllocManaged", 1, 1)
    assert gpu._library.cudaStreamBeginCapture(0, 0)
    gpu.log()
    assert gpu.faults == [
        "fault cuStreamSynchronize during a capture",
        "fault unknown call cuMemAllocManaged",
        "fault unknown call cudaStreamBeginCapture",
    ]
    gpu.faults.clear()
