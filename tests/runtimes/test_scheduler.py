import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engram_deploy as ed
from engram_deploy.errors import OutOfMemoryError
from engram_deploy.runtimes.backends.cpu import CpuBackend
from engram_deploy.runtimes.batching.runner import PassRunner
from engram_deploy.runtimes.decoding import scheduler
from engram_deploy.runtimes.decoding.steps import StepRunner
from tests.runtimes.test_generate import greedy
from tests.small_models import assert_close, checkpoint, logits_of, random_ids
from tests.tampering import change_weight

STEMS = [random_ids(280, seed=seed).tolist() for seed in range(2)]
REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda stem, shared, own: stem[:shared] + own,
            st.sampled_from(STEMS),
            st.sampled_from([0, 20, 45, 270]),
            st.lists(st.integers(0, 10), min_size=1, max_size=20),
        ),
        "max_new_tokens": st.integers(1, 30),
        "seed": st.integers(0, 3),
        "temperature": st.sampled_from([0, 1]),
    },
    optional={
        "top_k": st.just(4),
        "stop_ids": st.just([3]),
        "repetition_penalty": st.just(1.4),
        "speculate": st.just(False),
        "prompt_logprobs": st.just(True),
        "cache_salt": st.just("other"),
    },
)
# Each request, how many of its tokens to wait for before the next arrives, and whether to cancel.
TRAFFIC = st.lists(st.tuples(REQUESTS, st.integers(0, 30), st.booleans()), min_size=2, max_size=9)


def play(model, alone, traffic):
    """Whatever comes and goes, each result is that of the request run alone, on an empty cache."""
    requests = []
    for options, wait, cancel in traffic:
        requests.append(request := model.submit(**options, logprobs=True))
        for _ in zip(range(wait), request, strict=False):
            pass
        if cancel:
            requests[len(requests) // 2].cancel()
    for (options, *_), request in zip(traffic, requests, strict=True):
        with alone() as fresh:
            lone = fresh.submit(**options | {"speculate": False}, logprobs=True)
            expected = lone.result()
        result = request.result(timeout=60)
        count = len(result.ids) if result.finish_reason == "cancelled" else None
        assert result.ids == expected.ids[:count]
        assert_close(result.logprobs, expected.logprobs[:count])
        assert result.finish_reason in ("cancelled", expected.finish_reason)
        if options.get("prompt_logprobs") and result.ids:
            assert_close(*([piece.logprob for piece in r.prompt_pieces()] for r in (request, lone)))


@settings(max_examples=25)
@given(TRAFFIC)
def test_any_arrivals_cancels_and_shared_prefixes(model, small, traffic):
    play(model, lambda: ed.load(small.bundle, "cpu", threads=1), traffic)


@pytest.fixture
def fresh(exported):
    with ed.load(exported.bundle, "cpu", threads=1) as model:
        yield model


@pytest.fixture
def steps(monkeypatch):
    """For each step, how many tokens each of its rows took."""
    seen, run = [], StepRunner.run

    def recording(runner, rows, histories, chunks, *others):
        seen.append([len(chunk) for chunk in chunks])
        return run(runner, rows, histories, chunks, *others)

    monkeypatch.setattr(StepRunner, "run", recording)
    return seen


@pytest.fixture
def allocations(monkeypatch):
    """Each cache's rows and capacity. One of more than `limit` positions does not fit."""

    class Allocations(list):
        limit = float("inf")

    seen, allocate = Allocations(), CpuBackend.allocate

    def limited(backend, rows, capacity):
        if rows * capacity > seen.limit:
            raise OutOfMemoryError("Out of memory.")
        seen.append((rows, capacity))
        return allocate(backend, rows, capacity)

    monkeypatch.setattr(CpuBackend, "allocate", limited)
    return seen


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    reference = checkpoint(folder / "source", max_seq_len=4096)
    return ed.export(folder / "source", folder / "b", verify=False).path, reference


class Gate:
    """A processor that holds the scheduler's thread until the test lets it go."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, ids, logits):
        self.reached.set()
        assert self.opened.wait(60)


def test_a_long_prompt_joins_the_batch_a_chunk_at_a_time(long, steps):
    with ed.load(long[0], "cpu") as model:
        first = model.submit([1], 12, logits_processor=(gate := Gate()), speculate=False)
        assert gate.reached.wait(60) and not first.done
        with pytest.raises(TimeoutError):
            first.result(timeout=0)
        second = model.submit(random_ids(1000), 3, speculate=False)
        gate.opened.set()
        assert len(first.result().ids) == 12 and len(second.result().ids) == 3
    # The second step follows the move to a larger cache.
    assert steps[:11] == [[1], [1], [256], [1], [256], [1], [256], [1], [232], [1, 1], [1, 1]]


def test_prefixes_are_reused_across_calls_and_conversations(fresh, exported):
    first, second = (stem[:100] for stem in STEMS)
    answer = fresh.submit(first, 10).result()
    assert answer.cached_tokens == fresh.submit(second, 10).result().cached_tokens == 0
    turn = [*first, *answer.ids, 4, 4]
    result = fresh.submit(turn, 10).result()
    assert (result.cached_tokens, result.ids) == (109, greedy(exported.reference, turn, 10))
    assert fresh.submit(second, 1).result().cached_tokens == 99


def test_a_salt_keeps_prefixes_apart(fresh):
    salts = ["a", "b", None, "a", "b", None]
    cached = [fresh.submit(STEMS[0][:100], 1, cache_salt=s).result().cached_tokens for s in salts]
    assert cached == [0, 0, 0, 99, 99, 99]


def test_max_batch_bounds_the_running_requests(long, steps):
    with ed.load(long[0], "cpu", max_batch=3) as model:
        requests = model.submit_all([[1]] * 8, 4, seed=0, logits_processor=(gate := Gate()))
        assert gate.reached.wait(60) and model.occupancy() == (3, 5)
        gate.opened.set()
        assert [r.result().ids for r in requests] == model.generate([[1]] * 8, 4, seed=0)
        assert max(map(len, steps)) == 3 and model.occupancy() == (0, 0)


def test_more_memory_keeps_more_prefixes(long):
    prompts = random_ids(20, 50)
    for megabytes, expected in (None, False), (16, True):
        with ed.load(long[0], "cpu", prefix_cache_mb=megabytes) as model:
            cached = [model.submit(p, 1).result().cached_tokens for p in (*prompts, *prompts)]
        assert (cached[20:] == [49] * 20) == expected


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_a_prompts_scores_are_pytorchs_and_are_reused(fresh, exported, new_tokens):
    stem, options = STEMS[0], {"prompt_logprobs": True, "top_logprobs": 3}
    fresh.generate([stem], 1)  # leaves a state, but no scores
    prompts = {0: stem, 279: stem, 199: [*stem[:200], 10 - stem[200], 1], 1: stem[:2]}
    for cached, prompt in [*prompts.items(), (0, stem[:1])]:
        request = fresh.submit(prompt, new_tokens, **options)
        result = request.result(timeout=60)
        assert result.cached_tokens == cached and result.finish_reason == "length"
        ids, pieces = prompt + result.ids, request.prompt_pieces() + request.pieces()
        logits = logits_of(exported.reference, [ids])[0, :-1]
        expected = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        assert [piece.id for piece in pieces] == ids[1:] and len(result.ids) == new_tokens
        for piece, values in zip(pieces, expected, strict=True):
            best = np.argsort(-values)[:3]
            assert_close(piece.logprob, values[piece.id])
            assert_close(piece.top_logprobs, np.column_stack([best, values[best]]))
            assert dict(piece.top_logprobs).get(piece.id, piece.logprob) == piece.logprob


def test_clearing_the_cache_waits_for_running_requests(fresh, exported):
    prompt = STEMS[0][:100]
    running = fresh.submit(prompt, 5, logits_processor=(gate := Gate()))
    assert gate.reached.wait(60)
    fresh.clear_cache()
    gate.opened.set()
    assert running.result().ids == greedy(exported.reference, prompt, 5)
    assert [fresh.submit(prompt, 1).result().cached_tokens for _ in range(2)] == [0, 99]
    fresh.clear_cache()
    assert fresh.submit(prompt, 1).result().cached_tokens == 0


def test_prompts_of_one_call_compute_their_shared_prefix_once(fresh, exported, steps):
    prompts = [[*STEMS[0], token, 1] for token in range(8)]
    assert fresh.generate(prompts, 1) == [greedy(exported.reference, p, 1) for p in prompts]
    assert sum(map(sum, steps)) == 280 + 8 * 2


def test_where_rounding_depends_on_the_step_a_repeat_is_still_the_same(long, tmp_path):
    ed.export(long[0].with_name("source"), tmp_path / "b", weights="int4", verify=False)
    model, prompt = ed.load(tmp_path / "b", "cpu"), random_ids(600)
    first, second = (model.submit(prompt, 20, logprobs=True).result() for _ in range(2))
    assert (second.cached_tokens, second.logprobs) == (512, first.logprobs)
    first, second = model.submit_all([prompt] * 2, 0, prompt_logprobs=True)
    assert [first.result().cached_tokens, second.result().cached_tokens] == [0, 512]
    assert first.prompt_pieces() == second.prompt_pieces()


def test_memory_follows_use(long, allocations, monkeypatch):
    # Each call arrives before the rows of the last one are freed, as it may on a busy machine.
    release = scheduler.Scheduler._release
    monkeypatch.setattr(scheduler.Scheduler, "_release", lambda s: time.sleep(0.005) or release(s))
    monkeypatch.setattr(scheduler, "_RESERVED_AHEAD", 4)
    model, prompt = ed.load(long[0], "cpu", prefix_cache_mb=0), random_ids(250).tolist()
    assert not allocations
    for _ in range(2):
        assert model.generate([prompt], 12) == [greedy(long[1], prompt, 12)]
    model.generate([[1], [2], random_ids(2000)], 2)
    for _ in range(16):
        model.generate([[1]], 2)
    assert allocations == [(1, 256), (1, 512), (5, 2048), (1, 256)]


def test_short_of_memory_requests_wait_and_only_one_too_large_fails(long, allocations, monkeypatch):
    monkeypatch.setattr(scheduler, "_RESERVED_AHEAD", 4)
    model, allocations.limit = ed.load(long[0], "cpu"), 512
    prompts = [[1], random_ids(250).tolist(), [2], random_ids(600).tolist(), [3]]
    with pytest.raises(ed.BackendError, match=r"Prompt 3 .*Out of memory") as failure:
        model.generate(prompts, 12)
    expected = [greedy(long[1], prompt, 12) for prompt in prompts]
    assert failure.value.results == [*expected[:3], None, expected[4]]


@pytest.fixture(scope="module", params=[0, 9], ids=["padding", "ordinary"])
def overflowing(request, tmp_path_factory, target):
    """A model in which one token makes NaN, and that token. Rows are padded with 0."""
    folder = tmp_path_factory.mktemp("overflowing")
    source = checkpoint(folder / "source", tie_word_embeddings=False)
    ed.export(folder / "source", folder / "b", target=target, verify=False)
    spoilt = np.arange(11)[:, None] == request.param
    change_weight(folder / "b", "token_emb.weight", lambda weight: np.where(spoilt, np.nan, weight))
    return ed.load(folder / "b", "cpu"), source, request.param


def test_one_rows_nan_is_that_requests_alone(overflowing):
    model, _, bad = overflowing
    prompts, options = [[1, 2, 3], [1, bad, 2, 2], [4]], {"logit_bias": {bad: -np.inf}}
    expected = [model.generate([prompts[i]], 9, **options)[0] for i in (0, 2)]
    with pytest.raises(ed.BackendError, match=r"Prompt 1 failed.*NaN") as failure:
        model.generate(prompts, 9, **options)
    assert failure.value.results == [expected[0], None, expected[1]]
    assert model.generate([[1, 2, 3], [4], [4]], 9, **options) == [*expected, expected[1]]


def test_a_row_is_clean_after_an_overflow(overflowing):
    model, source, bad = overflowing
    batch, expected = model.batch(2), logits_of(source, [[1, 2, 3]])[0]
    with pytest.raises(ed.BackendError, match="NaN"):
        batch.feed([[1, 2, bad, 1], [1]])
    assert batch.lengths == [0, 0]
    assert_close(batch.feed([[1], [1, 2, 3]]), expected[[0, 2]])
    assert_close(batch.feed([[2], []])[0], expected[1])


def test_a_processors_error_is_its_requests_alone(fresh):
    def impatient(ids, logits):
        fresh.generate([[1]], 1)

    failing = [fresh.submit([1], 5, logits_processor=f) for f in (lambda *_: 1 / 0, impatient)]
    assert len(fresh.submit([1], 5).result().ids) == 5
    with pytest.raises(ZeroDivisionError):
        list(failing[0])
    with pytest.raises(ed.InputError, match="its own model"):
        failing[1].result()


def test_a_waiting_request_is_cancelled_at_once_and_a_dropped_stream_stops(fresh, steps):
    running = fresh.submit([1], 200, logits_processor=(gate := Gate()))
    assert gate.reached.wait(60)
    (waiting := fresh.submit([2], 5)).cancel()
    assert waiting.result(timeout=0).finish_reason == "cancelled"
    running.cancel()
    gate.opened.set()
    assert (running.result().finish_reason, len(running.result().ids)) == ("cancelled", 1)

    def hold_the_second(ids, logits):
        assert len(ids) == 1 or closed.wait(60)

    closed, _ = threading.Event(), steps.clear()
    stream = fresh.stream([[1]], 200, logits_processor=hold_the_second, speculate=False)
    next(stream)
    stream.close()
    closed.set()
    fresh.generate([[2]], 1)
    assert len(steps) <= 3


def test_closing_waits_for_the_running_step(fresh, monkeypatch):
    request = fresh.submit([1], 10**7, keep_last=9, logits_processor=(gate := Gate()))
    assert gate.reached.wait(60)
    other, start = Gate(), PassRunner.start
    monkeypatch.setattr(PassRunner, "start", lambda *args: other(None, None) or start(*args))
    with ThreadPoolExecutor(2) as threads:
        logits = threads.submit(fresh.logits, [[1] * 300])
        assert other.reached.wait(60)
        closing = threads.submit(fresh.close)
        for held in other, gate:
            with pytest.raises(TimeoutError):
                closing.result(timeout=0.05)
            held.opened.set()
        assert logits.result().shape == (1, 300, 11) and closing.result() is None
    for use in request.result, lambda: fresh.submit([1]):
        with pytest.raises(ed.InputError, match="closed"):
            use()


def test_python_exits_cleanly_with_a_request_running(small):
    script = (
        "import sys, engram_deploy as ed;"
        "next(iter(ed.load(sys.argv[1], 'cpu').submit([1], 10**7, keep_last=9)))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, small.bundle], capture_output=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_prompt_that_overflows_while_it_is_scored_fails_alone(overflowing):
    model, _, bad = overflowing
    spoilt, sound = model.submit_all([[1, bad, 2], [1, 2, 3, 4]], 0, prompt_logprobs=True)
    with pytest.raises(ed.BackendError, match="NaN"):
        spoilt.result(timeout=60)
    assert sound.result(timeout=60).ids == []
    assert np.isfinite([piece.logprob for piece in sound.prompt_pieces()]).sum() == 3
