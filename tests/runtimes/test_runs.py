"""Tokens that a GPU's tails choose and feed back, run here on the CPU, are the host sampler's."""

from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engram_deploy as ed
from engram_deploy.bundle import tails
from engram_deploy.bundle.manifest import Decoder
from engram_deploy.checkpoints import spec_from_config
from engram_deploy.exporters.lowering.tails import tail_graphs
from engram_deploy.runtimes.decoding import runs, sampling
from engram_deploy.runtimes.decoding.cache import Cache
from engram_deploy.runtimes.decoding.settings import Options, checked_settings
from tests.like_a_gpu import like_a_gpu
from tests.runtimes import test_scheduler
from tests.small_models import assert_close, checkpoint, config
from tests.tampering import change_weight

OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "temperature": st.sampled_from([0, 1e-40, 0.3, 1, 4])},
    optional={
        "top_k": st.sampled_from([1, 2, 7, 50, 1024]),
        "top_p": st.sampled_from([0.01, 0.5, 0.93]),
        "min_p": st.sampled_from([0.02, 0.6, 1]),
        "logit_bias": st.dictionaries(
            st.integers(0, 10), st.sampled_from([-np.inf, -1e50, -2, 0.5, 100]), max_size=5
        ),
    },
)


@cache
def choosers(vocab_size):
    spec = spec_from_config(config(None, vocab_size=vocab_size))
    graphs = tail_graphs(Decoder(spec=spec, states=(), capacity=None, graphs={}), False)
    content = {
        name: ir.to_proto(graphs[name][1]).SerializeToString() for name in ("greedy", "draw")
    }
    return {
        n: ort.InferenceSession(c, providers=["CPUExecutionProvider"]) for n, c in content.items()
    }


def sampler_for(options, vocab_size):
    defaults = Options(stop_ids=[], speculate=False)
    own = checked_settings(None, options, defaults, vocab_size, 99)
    return sampling.Sampler(own, [1], (options["seed"], 0), vocab_size)


def chosen_in_the_graph(samplers, logits):
    """Each row's token and its log-probability."""
    name, inputs = runs._tail_inputs(samplers)
    session, feed = choosers(logits.shape[1])[name], {}
    for port in session.get_inputs():
        empty = np.zeros(
            [len(logits), *port.shape[1:]][: len(port.shape)] if port.name not in inputs else 0
        )
        value = logits[:, None] if port.name == tails.VALUES else inputs.get(port.name, empty)
        feed[port.name] = value.astype(np.int64 if "int" in port.type else np.float32)
    outputs = session.run([tails.NEXT + tails.CHOSEN, tails.NEXT + tails.LOGPROBS], feed)
    return (values[:, -1] for values in outputs)


@pytest.mark.parametrize("vocab_size", [11, 1024, 1031, 5000])
@given(st.lists(OPTIONS, min_size=1, max_size=5), st.sampled_from([2, 1000]), st.integers(0, 99))
def test_a_tail_draws_what_the_host_does(vocab_size, options, fineness, seed):
    """Coarse logits have many ties, as those of 16 bits do."""
    noise = np.random.default_rng(seed).normal(0, 4, (len(options), vocab_size))
    logits = (np.round(noise * fineness) / fineness).astype(np.float32)
    samplers = [sampler_for(own, vocab_size) for own in options]
    tokens, logprobs = chosen_in_the_graph(samplers, logits)
    for row, sampler in enumerate(samplers):
        if np.isinf(logprobs[row]):  # only a nucleus of over 1,024 is left to the host
            assert vocab_size > 1024 and sampler.settings.top_p < 1 < sampler.settings.temperature
            continue
        # Rounding may move a boundary past the random number, by no more than this.
        uniform, hosts = sampler.uniforms(1)[0], []
        for shift in -2e-6, 0, 2e-6:
            sampler.uniforms = lambda count, u=uniform + shift: [u]
            hosts.append(sampling._from_all([(sampler, 0)], logits[row : row + 1])[0][0])
        assert tokens[row] in hosts
        true = logits[row, tokens[row]] - np.logaddexp.reduce(logits[row], dtype=np.float64)
        assert_close(logprobs[row], true)


@pytest.mark.parametrize("vocab_size", [11, 5000])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3}, {}])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_overflow_is_left_to_the_host(vocab_size, options, value):
    logits = np.zeros((2, vocab_size), np.float32)
    logits[0, 7] = value
    tokens, logprobs = chosen_in_the_graph(
        [sampler_for(options | {"seed": 0}, vocab_size)] * 2, logits
    )
    assert np.isfinite(logprobs).tolist() == [False, True] and 0 <= tokens[0] < vocab_size


@pytest.fixture
def made(monkeypatch):
    """The steps of each run."""
    seen, run = [], Cache.run_ahead
    monkeypatch.setattr(Cache, "run_ahead", lambda *call: seen.append(call[2]) or run(*call))
    return seen


def test_any_arrivals_cancels_and_shared_prefixes(exported, small, made):
    @settings(max_examples=15)
    @given(test_scheduler.TRAFFIC)
    def check(traffic):
        test_scheduler.play(model, lambda: ed.load(small.bundle, "cpu", threads=1), traffic)

    with like_a_gpu(exported.bundle) as model:
        check()
    assert max(made) == 8  # which is all that an arrival waits for


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, [16, 16, 7]),
        ({"top_p": 0.8, "min_p": 0.1, "logit_bias": {2: 1.5}, "seed": 1}, [16, 16, 7]),
        ({"min_new_tokens": 20, "seed": 1}, [16, 4]),
        ({"repetition_penalty": 1.2}, []),
        ({"top_logprobs": 2}, []),
        ({"logits_processor": lambda ids, logits: -logits}, []),
        ({"logit_bias": {2: 1e9, 3: 1e9}, "seed": 1}, []),
    ],
)
def test_only_settings_that_need_the_host_take_its_path(model, exported, made, options, runs):
    prompts, options = [[1, 2, 3], [4, 5], [4, 5]], options | {"speculate": False}
    assert like_a_gpu(exported.bundle).generate(prompts, 40, **options) == model.generate(
        prompts, 40, **options
    )
    assert made == runs


@pytest.mark.parametrize(
    "options", [{"stop_ids": [3]}, {"stop": "GA"}, {"keep_last": 300}], ids=str
)
def test_what_ran_past_an_end_is_cut_off(model, exported, made, options):
    ours, prompt = like_a_gpu(exported.bundle), [5, 6] * (155 if "keep_last" in options else 10)
    options = options | {"temperature": 3, "seed": 2, "speculate": False, "logprobs": True}
    for _ in range(2):  # the second turn starts from the state that the first has left
        found, expected = (m.submit(prompt, 200, **options).result() for m in (ours, model))
        assert (found.ids, found.text) == (expected.ids, expected.text)
        assert found.finish_reason == expected.finish_reason
        assert_close(found.logprobs, expected.logprobs, 5e-3)
        prompt = (prompt + found.ids[:40] + [7, 8, 7])[:310]
    assert made


def test_a_large_nucleus_goes_back_to_the_host(tmp_path, made):
    checkpoint(tmp_path / "source", vocab_size=3000)
    bundle = ed.export(tmp_path / "source", tmp_path / "b", verify=False).path
    options = {"top_p": 0.99, "temperature": 5, "seed": 0, "speculate": False}
    expected = ed.load(bundle, "cpu", 1).generate([[1, 2]], 100, **options)
    assert like_a_gpu(bundle).generate([[1, 2]], 100, **options) == expected
    assert len(made) == 2  # it rests after each


def test_one_rows_overflow_fails_that_request_alone(tmp_path, made):
    checkpoint(tmp_path / "source", tie_word_embeddings=False)
    bundle = ed.export(tmp_path / "source", tmp_path / "b", verify=False).path
    change_weight(bundle, "token_emb.weight", lambda w: np.where(np.c_[:11] == 9, np.nan, w))
    options = {"temperature": 50, "seed": 0, "speculate": False}
    with like_a_gpu(bundle) as ours:
        sound = ours.submit([1, 2], 300, logit_bias={9: -np.inf}, **options)
        with pytest.raises(ed.BackendError, match="NaN"):
            ours.submit([1, 2], 300, **options).result()
        expected = ed.load(bundle, "cpu", 1).generate(
            [[1, 2]], 300, logit_bias={9: -np.inf}, **options
        )
        assert [sound.result().ids] == expected and made
