"""What the GPU backends share, with real values: TensorRT's stand-in runs graphs on the CPU."""

import gc
import json
import re
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import engram_deploy as ed
from engram_deploy.bundle import Bundle, engines
from engram_deploy.checkpoints import read_checkpoint
from engram_deploy.exporters.engines import build
from engram_deploy.exporters.engines.builder import Compiled
from engram_deploy.plugins.kernel import HashKernel, compile_ptx
from engram_deploy.runtimes.backends.device import Device, DeviceMemory, Event, open_device
from engram_deploy.runtimes.doctor import diagnose
from tests.null_cuda.host_tensorrt import Checked, HostTensorRt, IExecutionContext
from tests.null_cuda.kinds import traced_module
from tests.null_cuda.library import moved
from tests.runtimes import test_pipeline, test_scheduler
from tests.runtimes.test_batch import ACTIONS, play
from tests.small_models import assert_close, logits_of, random_ids
from tests.tampering import change_weight, copy_of
from tests.tensorrt_bindings import run_with_tensorrt_bindings

LIBRARIES = pytest.mark.parametrize("library", ["tensorrt", "tensorrt-rtx"])


@pytest.fixture
def served(gpu, bundles, tmp_path, monkeypatch):
    """Gives a copy of a bundle, with its TensorRT-RTX engine relabelled for a library."""

    def prepare(library="tensorrt", name="engine", change=lambda bundle: None):
        record = engines.read_record(Bundle.open(bundles / name), "tensorrt-rtx")
        change(bundle := copy_of(bundles / name, tmp_path))
        opened = Bundle.open(bundle)
        record = record.model_copy(update={"model_digest": engines.model_digest(opened)})
        if library == "tensorrt":
            record = record.model_copy(update={"library": library, "target": str(open_device(0))})
            for tail in record.files:
                built = engines.engine_path(opened, "tensorrt-rtx", tail)
                built.rename(engines.engine_path(opened, library, tail))
            engines.record_path(opened, "tensorrt-rtx").unlink()
        engines.record_path(opened, library).write_text(record.model_dump_json())
        prepare.trt = HostTensorRt(gpu, opened, record)
        monkeypatch.setattr(engines, "import_library", lambda name: prepare.trt)
        return opened.path

    return prepare


@pytest.fixture(scope="session")
def reference(bundles):
    return read_checkpoint(bundles / "sources/small").reference()


@LIBRARIES
def test_any_feeds_and_rewinds(served, library, reference):
    @settings(max_examples=8, suppress_health_check=list(HealthCheck))
    @given(ACTIONS)
    def check(actions):
        play(model, reference, actions)

    with ed.load(served(library), "tensorrt") as model:
        check()


def test_any_arrivals_cancels_and_shared_prefixes(served):
    @settings(max_examples=8, suppress_health_check=list(HealthCheck))
    @given(test_scheduler.TRAFFIC)
    def check(traffic):
        test_scheduler.play(model, lambda: ed.load(bundle, "cpu", threads=1), traffic)

    with ed.load(bundle := served(), "tensorrt") as model:
        check()


@pytest.mark.parametrize(
    ("options", "fetches"),
    [
        ({}, 0),
        ({"top_k": 50, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.3}, 0),
        ({"top_p": 0.9, "seed": 1}, 1),  # for the first token, which the host chooses
        ({"logit_bias": {5: 3}}, 1),
        ({"top_p": 0.9, "seed": 1, "repetition_penalty": 1.3}, 20),
        ({"top_logprobs": 3}, 20),
    ],
)
def test_all_logits_are_fetched_only_for_a_setting_that_needs_them(
    served, bundles, gpu, options, fetches
):
    with ed.load(served(name="engine-top"), "tensorrt") as model:
        gpu.log()
        result = model.submit([1, 2, 3], 20, logprobs=True, speculate=False, **options).result()
    assert moved(gpu.log(), "download").count(4 * 1031) == fetches
    expected = ed.load(bundles / "odd-fp32", "cpu").submit([1, 2, 3], 20, logprobs=True, **options)
    assert result.ids == expected.result().ids
    assert_close(result.logprobs, expected.result().logprobs)


def test_a_row_is_clean_again_after_an_overflow(served, reference):
    def spoil(bundle):
        spoilt = np.arange(11)[:, None] == 9
        change_weight(bundle, "token_emb.weight", lambda w: np.where(spoilt, np.nan, w))

    with (
        ed.load(served(change=spoil), "tensorrt", self_check=False) as model,
        model.batch(1) as batch,
    ):
        with pytest.raises(ed.BackendError, match="NaN"):
            batch.feed([[1, 2, 9, 2]])
        assert batch.lengths == [0]
        assert_close(batch.feed([[3]]), logits_of(reference, [[3]])[:, -1])


@LIBRARIES
@pytest.mark.parametrize(("name", "source"), [("engine", "small"), ("engine-top", "odd")])
def test_every_verification_case(served, library, bundles, name, source):
    assert ed.verify(served(library, name), bundles / "sources" / source, backend="tensorrt")


@LIBRARIES
def test_a_decode_step_moves_only_ids_and_logits(served, library, gpu):
    with ed.load(served(library), "tensorrt") as model, model.batch(2) as batch:
        batch.feed([[1], [2]])
        gpu.log()
        batch.feed([[3], [4]])
        step = gpu.log()
    assert moved(step, "upload") == [3 * 256 + 2 * 4 * 8] and moved(step, "download") == [
        2 * 11 * 4
    ]
    assert ("replay" in step) == (library == "tensorrt")  # TensorRT-RTX captures for itself
    assert not [line for line in step if line.startswith("allocate") or "pageable" in line]


def test_a_step_reads_the_filled_part_of_the_cache(served, reference):
    ids = random_ids(1, 258)
    with ed.load(served(), "tensorrt") as model, model.batch(1) as batch:
        batch.feed(ids[:, :255])
        for end in 256, 257, 258:
            assert_close(batch.feed(ids[:, end - 1 : end]), logits_of(reference, ids)[:, end - 1])
    assert served.trt.windows[-3:] == [256, 320, 320]


@LIBRARIES
def test_closing_frees_everything_at_once(served, library, gpu):
    with ed.load(served(library), "tensorrt") as model:
        batch = model.batch(2)
        for _ in range(3):
            batch.feed([[1], [2]])
        assert gpu.live_objects
    assert not gpu.live_objects


def test_running_out_of_memory_is_said_and_survived(served, gpu, reference):
    with ed.load(served(), "tensorrt") as model:
        with gpu.setting("memory", 300_000), pytest.raises(ed.BackendError, match="out of memory"):
            model.batch(3)
        assert_close(model.logits([[1, 2]]), logits_of(reference, [[1, 2]]))


def test_each_gpu_has_its_own_lock_and_a_free_never_waits(gpu):
    memory, entered = [DeviceMemory(open_device(0), 8)], threading.Event()

    def elsewhere():
        memory.clear()
        with open_device(1).current():
            entered.set()

    with open_device(0).current():
        threading.Thread(target=elsewhere).start()
        assert entered.wait(30) and gpu.live_objects == 1
    assert gpu.live_objects == 0


def test_tensorrt_11_has_every_call_and_a_foreign_engine_is_refused(served, tmp_path):
    with ed.load(bundle := served(), "tensorrt") as model:
        model.logits([[1]])
    record = bundle / "engines/tensorrt.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"target": "Other (sm_90)"}))
    with pytest.raises(ed.BundleError, match=r"built for Other.*Rebuild"):
        ed.load(bundle, "tensorrt")

    script = "from tests.null_cuda.host_tensorrt import check_member\n"
    for call in Checked.used:
        if not call[0].startswith("IRuntime"):  # used with TensorRT-RTX alone
            script += f"check_member(tensorrt, *{call})\n"
    assert "execute_async_v3" in script
    run_with_tensorrt_bindings(script, tmp_path)


def test_the_profile_limits_rows_but_not_prompts(served, reference):
    bundle, ids = served("tensorrt-rtx"), random_ids(7, 100)
    with ed.load(bundle, "tensorrt") as model:
        assert_close(model.logits(ids), logits_of(reference, ids))
        assert model.generate(ids, 5) == ed.load(bundle, "cpu").generate(ids, 5)
        with pytest.raises(ed.InputError, match="--max-batch 4"):
            model.batch(4)


def test_a_non_causal_model_must_fit_the_profile(served, bundles):
    reference, ids = read_checkpoint(bundles / "sources/non-causal").reference(), random_ids(2, 25)
    with ed.load(served(name="engine-non-causal"), "tensorrt") as model:
        assert_close(model.logits(ids[:, :24]), logits_of(reference, ids[:, :24]))
        with pytest.raises(ed.InputError, match="--max-chunk 25"):
            model.logits(ids)


def test_auto_runs_only_an_engine_that_this_user_built(served):
    bundle = served("tensorrt-rtx")
    with pytest.warns(UserWarning, match="Running on cuda.*executable code"):
        assert "Not using TensorRT" in ed.load(bundle, self_check=False).backend_reason
    marker = engines.built_here_marker(engines.read_record(Bundle.open(bundle), "tensorrt-rtx"))
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    assert ed.load(bundle).backend == "tensorrt"


def test_an_old_driver_is_named_wherever_it_matters(bundles, gpu, monkeypatch):
    monkeypatch.setattr("engram_deploy.runtimes.backends.device._OPENED", {})
    with gpu.setting("driver", 12080):
        assert "CUDA 12.8" in diagnose().backends["cuda"].problem
        with pytest.raises(ed.BackendError, match="driver 580"):
            ed.load(bundles / "fp16", "cuda")
        with pytest.warns(UserWarning, match="Running on cpu.*driver 580"):
            assert ed.load(bundles / "fp16").backend == "cpu"


def test_the_runtime_cache_is_kept_outside_the_bundle(served, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    ed.load(bundle := served("tensorrt-rtx"), "tensorrt").close()
    ed.load(bundle, "tensorrt").logits([[1]])  # dropped, and never closed
    gc.collect()
    *_, saved = caches = list((tmp_path / "cache/engram-deploy/runtime-caches").iterdir())
    assert [cache.read_bytes() for cache in caches] == [b".."] * 5  # the model's and the tails'
    monkeypatch.setenv("XDG_CACHE_HOME", str(saved))
    with pytest.warns(UserWarning, match="compile its kernels again"):
        ed.load(bundle, "tensorrt").close()


def test_turing_needs_an_engine_of_its_own(served, monkeypatch):
    bundle = served("tensorrt-rtx")
    monkeypatch.setattr(open_device(0), "capability", 75)
    assert "--turing" in diagnose().backends["tensorrt"].limit
    with pytest.raises(ed.BundleError, match=r"from Ampere on.*sm_75.*Rebuild"):
        ed.load(bundle, "tensorrt")
    with pytest.raises(ed.BackendError, match=r"On Turing.*--precision fp16"):
        ed.build_engine(bundle, library="tensorrt-rtx")


@pytest.mark.parametrize("capability", [90, 100])
def test_rtx_is_refused_on_a_gpu_that_it_does_not_list(served, monkeypatch, tmp_path, capability):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bundle = served("tensorrt-rtx")
    marker = engines.built_here_marker(engines.read_record(Bundle.open(bundle), "tensorrt-rtx"))
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    monkeypatch.setattr(open_device(0), "capability", capability)
    problem = rf"does not support .*sm_{capability}.*--library tensorrt, or use --backend cuda"
    with pytest.raises(ed.BackendError, match=problem):
        ed.load(bundle, "tensorrt")
    with pytest.warns(UserWarning, match=f"Running on cuda.*{problem}"):
        ed.load(bundle, self_check=False).close()
    assert re.search(problem, diagnose().backends["tensorrt"].problem)


def test_a_runtime_that_cannot_start_gives_the_logged_reason(served):
    def refuse(logger):
        logger.log(served.trt.ILogger.ERROR, "The driver is too old.")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    bundle, served.trt.Runtime = served(), refuse
    problem = "TensorRT could not start its runtime. The driver is too old."
    with pytest.raises(ed.BackendError, match=problem):
        ed.load(bundle, "tensorrt")
    assert diagnose().backends["tensorrt"].problem == problem


def test_the_kernel_launches(gpu):
    device = open_device(0)
    HashKernel(device).launch([256, 512, 768, 1024], [2, 3, 4, 5], 2048, device.stream)
    assert "kernel ngram_hash" in gpu.log()


def test_ptx_is_compiled_for_the_gpu_and_its_driver(gpu, monkeypatch):
    device = open_device(0)
    monkeypatch.setattr(device, "cuda_version", (99, 0))
    with gpu.setting("driver", 99000):
        ptx = compile_ptx(device).decode()
    parameters = re.findall(r"\.param \.u(\d+)[^\n,]* ngram_hash_param_\d", ptx)
    assert ".target sm_86" in ptx and parameters == [*["64"] * 4, *["32"] * 4, "64"]
    monkeypatch.setattr(device, "cuda_version", (12, 4))
    with pytest.raises(ed.BackendError, match=r"nvidia-cuda-nvrtc==12\.4"):
        compile_ptx(device)


def test_doctor_with_a_gpu(served):
    served("tensorrt-rtx")
    found = diagnose()
    assert found.driver == "CUDA 13.2" and found.gpus[1].startswith("Null GPU (sm_86)")
    assert found.backends["tensorrt"].works
    assert "wrong result" in found.backends["cuda"].problem  # as it must, with no kernel run


def test_host_tables_reach_the_device_with_the_ids(served):
    bundle, ids = served(name="engine-host"), random_ids(2, 40)
    with ed.load(bundle, "tensorrt") as model:
        assert_close(model.logits(ids), ed.load(bundle, "cpu").logits(ids))


def test_an_encoder(served):
    assert ed.verify(served(name="engine-traced"), traced_module(), backend="tensorrt")


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_weights_larger_than_the_gpu_are_refused_before_loading(served, gpu, backend, monkeypatch):
    bundle = served()
    monkeypatch.setattr(open_device(0), "total_memory", 1000)
    with pytest.raises(ed.BackendError, match="--tables-on host"):
        ed.load(bundle, backend)
    assert not [line for line in gpu.log() if line.startswith("allocate")]


@LIBRARIES
def test_any_rows_and_forks(served, library, reference):
    @settings(max_examples=4, suppress_health_check=list(HealthCheck))
    @given(test_pipeline.FAMILIES)
    def check(families):
        test_pipeline.assert_each_is_as_alone(model, reference, test_pipeline.rows_of(families))

    with ed.load(served(library), "tensorrt") as model:
        check()


def test_a_run_of_steps_has_one_copy_each_way_and_one_wait(served, gpu):
    prompts, options = [[1, 2], [3]], {"top_p": 0.9, "seed": 0, "speculate": False}
    with ed.load(bundle := served(), "tensorrt") as model:
        for _ in range(2):
            gpu.log()
            found = model.generate(prompts, 33, **options)
        counts = Counter(line.split()[0] for line in gpu.log())
    assert found == ed.load(bundle, "cpu").generate(prompts, 33, **options)
    assert counts["upload"] == counts["download"] == counts["wait"] <= 4 and counts["replay"] >= 32


def test_a_damaged_tail_is_never_loaded(served):
    engine = (bundle := served()) / "engines/tensorrt.draw.engine"
    engine.write_bytes(engine.read_bytes()[::-1])
    with pytest.raises(ed.BundleError, match=r"tensorrt\.draw\.engine.*digest.*Rebuild"):
        ed.load(bundle, "tensorrt")


@pytest.fixture
def first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def stale_replay(monkeypatch):
    monkeypatch.setattr(Device, "capture", lambda device, enqueue: lambda: None)


def state_left_behind(monkeypatch):
    """Each step writes its new state elsewhere."""
    bind, elsewhere = IExecutionContext.set_tensor_address, DeviceMemory(open_device(0), 1 << 20)

    def misbind(context, name, address):
        return bind(context, name, elsewhere.address if name == "present.1.key" else address)

    monkeypatch.setattr(IExecutionContext, "set_tensor_address", misbind)


def no_copy_of_rows(monkeypatch):
    monkeypatch.setattr(Device, "copy_2d", lambda *arguments: None)


def no_feedback(monkeypatch):
    monkeypatch.setattr(Device, "copy", lambda *arguments: None)


def no_event(monkeypatch):
    """The results of a job's step never arrive."""
    download, record = Device.download, Event.record
    monkeypatch.setattr(Device, "download", lambda *call: download(*call) or last.append(call[1]))
    monkeypatch.setattr(Event, "record", lambda event: record(event) or last[-1].fill(0))
    last = []


@pytest.mark.parametrize(
    ("fault", "name", "part"),
    [
        (stale_replay, "engine", "a replayed step"),
        (state_left_behind, "engine", "ragged rows|updated in place"),
        (no_copy_of_rows, "engine", "a copied prefix"),
        (no_feedback, "engine", "tokens that it chooses"),
        (no_event, "engine", "pooled embeddings"),
        (stale_replay, "engine-traced", "the output"),
    ],
)
def test_the_self_check_finds_a_fault_and_frees_the_gpu(served, first_use, fault, name, part):
    bundle = served(name=name)
    with pytest.MonkeyPatch.context() as patch:
        fault(patch)
        with pytest.raises(
            ed.BackendError, match=f"tensorrt.*self-check.*({part}).*--backend cuda"
        ):
            ed.load(bundle, "tensorrt")
        ed.load(bundle, "tensorrt", self_check=False).close()
    ed.load(bundle, "tensorrt").close()


def test_a_pass_is_remembered_for_one_device_and_driver(served, first_use, bundles, monkeypatch):
    def steps_of_a_load(bundle):
        served.trt.windows.clear()
        ed.load(bundle, "tensorrt").close()
        return len(served.trt.windows)

    assert steps_of_a_load(bundle := served()) and not steps_of_a_load(bundle)
    monkeypatch.setattr(open_device(0), "identity", "a later driver")
    assert steps_of_a_load(bundle)
    monkeypatch.setattr(open_device(0), "identity", "another GPU")
    assert ed.verify(bundle, bundles / "sources/small", backend="tensorrt")
    assert not steps_of_a_load(bundle)


def test_a_build_on_a_gpu_checks_its_engine(served, first_use, monkeypatch):
    """The builder does not start on a false driver, so it gives back the engines that exist."""
    bundle = served("tensorrt-rtx")

    def compiled(trt, graph, *others):
        tail = graph.suffixes[0] if graph.name.startswith("tail") else ""
        return Compiled((bundle / f"engines/tensorrt-rtx{tail}.engine").read_bytes(), b"", [])

    monkeypatch.setattr(build, "compile_engine", compiled)
    options = {"library": "tensorrt-rtx", "max_batch": 3, "max_chunk": 24}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ed.BackendError, match="self-check"):
        no_feedback(patch)
        ed.build_engine(bundle, **options)
    assert ed.build_engine(bundle, **options).self_checked
