"""Completions and chat through OpenAI's own client, against `generate` and PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import engram_deploy as ed
from tests.server.servers import NAME, serving
from tests.small_models import assert_close, checkpoint
from tests.tampering import change_weight

PROMPTS = ["The cat sat on the mat.", "café crème \u2028 was", "T"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "café?"}]
SHARED = {"temperature": st.sampled_from([0, 0.7]), "top_p": st.just(0.8)}
EXTRA = {"top_k": st.just(5), "min_p": st.just(0.1), "repetition_penalty": st.just(1.3)}


def results(model, prompts, count, **options):
    return [request.result() for request in model.submit_all(prompts, count, **options)]


def log_probabilities(chatty, ids):
    return chatty.reference(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


@given(
    st.lists(st.sampled_from(PROMPTS), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {"seed": st.integers(0, 3)}, optional=SHARED | {"stop": st.sampled_from(["a", ["e", "ca"]])}
    ),
    st.fixed_dictionaries({}, optional=EXTRA),
    st.tuples(st.integers(1, 3), st.integers(0, 30), st.booleans(), st.booleans()),
)
def test_any_completion_equals_generate(served, chatty, texts, shared, extra, shape):
    (n, count, as_ids, stream), model = shape, chatty.model
    prompts = list(map(model.encode, texts))
    copies = [prompt for prompt in prompts for _ in range(n)]
    expected = results(model, copies, count, logit_bias={2: 3, 70: 2}, **shared, **extra)
    fields = shared | {"n": n, "max_tokens": count, "logit_bias": {"2": 3, "70": 2}}
    fields |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = served.complete(
        prompts if as_ids else texts, **fields, extra_body=extra | {"return_token_ids": True}
    )
    chunks = list(answer) if stream else [answer]
    for index, result in enumerate(expected):
        parts = [c for chunk in chunks for c in chunk.choices if c.index == index]
        assert "".join(part.text for part in parts) == result.text
        assert [token for part in parts for token in part.token_ids] == result.ids
        assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + [
            result.finish_reason
        ]
    usage, new = chunks[-1].usage, sum(len(result.ids) for result in expected)
    assert (usage.prompt_tokens, usage.completion_tokens) == (sum(map(len, prompts)), new)
    assert usage.total_tokens == usage.prompt_tokens + new
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[0].model == NAME


def test_the_defaults_are_openais(served, chatty):
    texts = {served.complete("The", logit_bias={"2": -100}).choices[0].text for _ in range(3)}
    assert len(texts) == 3
    assert served.complete("The", logit_bias={"2": -100}).usage.completion_tokens == 16
    assert served.complete([5] * 125, logit_bias={"2": -100}).usage.completion_tokens == 3
    greedy = chatty.model.submit(chatty.model.encode("The"), 16).result().text
    assert served.complete("The", top_p=0).choices[0].text == greedy
    assert len({served.complete("The", seed=-1).choices[0].text for _ in range(2)}) == 1


def test_ignore_eos_and_other_ends(served):
    def ending(**extra):
        answer = served.complete("T", logit_bias={"2": 100, "9": 50}, extra_body=extra)
        return answer.usage.completion_tokens, answer.choices[0].finish_reason

    assert ending() == (1, "stop")
    assert ending(ignore_eos=True) == (16, "length")
    assert ending(min_tokens=4) == (5, "stop")
    assert ending(ignore_eos=True, stop_token_ids=[2]) == (1, "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("count", "as_ids"), [(0, False), (1, True), (9, False)])
def test_echo_gives_pytorchs_log_probabilities(served, chatty, count, as_ids, stream):
    model, text = chatty.model, "The café sat on the mat, and THE rat was served on the mat."
    prompt = model.encode(text)
    made = model.submit(prompt, count).result()
    answer = served.complete(
        prompt if as_ids else text,
        max_tokens=count,
        temperature=0,
        echo=True,
        logprobs=2,
        stream=stream,
    )
    parts = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    tokens, values, tops, offsets = (
        [entry for part in parts for entry in getattr(part.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    whole, ids = "".join(part.text for part in parts), prompt + made.ids
    expected = log_probabilities(chatty, ids)[:-1]
    assert whole == text + made.text and values[0] is tops[0] is None
    assert_close(values[1:], expected[range(len(ids) - 1), ids[1:]])
    for token, value, top, row in zip(tokens[1:], values[1:], tops[1:], expected, strict=True):
        assert top[token] == value
        assert_close(sorted(top.values())[-2:], sorted(row)[-2:])
    assert offsets == sorted(offsets)
    for token, offset in zip(tokens[: len(prompt)], offsets, strict=False):
        assert token.startswith("token_id:") or whole.startswith(token, offset)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_equals_generate(served, chatty, stream):
    prompt = chatty.model.encode_chat(MESSAGES, speaker="cat")
    expected = results(chatty.model, [prompt] * 2, 12, seed=4)
    parts = [{"type": "text", "text": MESSAGES[1]["content"]}]
    fields = {
        "messages": [MESSAGES[0] | {"role": "developer"}, {"role": "user", "content": parts}],
        "extra_body": {"chat_template_kwargs": {"speaker": "cat"}},
        **{"model": NAME, "max_completion_tokens": 12, "seed": 4, "n": 2},
        **{"logprobs": True, "top_logprobs": 3},
    }
    if stream:
        with served.client.chat.completions.stream(**fields) as events:
            answer = events.until_done().current_completion_snapshot
    else:
        answer = served.client.chat.completions.create(**fields)
    for choice, result in zip(answer.choices, expected, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", result.text)
        assert choice.finish_reason == result.finish_reason
        rows = log_probabilities(chatty, prompt + result.ids)[len(prompt) - 1 : -1]
        for entry, token, row in zip(choice.logprobs.content, result.ids, rows, strict=True):
            assert_close(entry.logprob, row[token])
            assert_close([other.logprob for other in entry.top_logprobs], sorted(row)[:-4:-1])
            assert entry.bytes is None or bytes(entry.bytes).decode() == entry.token


def test_a_chat_may_fill_the_context(served):
    answer = served.client.chat.completions.create(
        model=NAME, messages=MESSAGES, logit_bias={"2": -100}
    )
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (128, "length")


def test_sixteen_clients_each_get_their_own_text(served, chatty):
    def ask(seed):
        stream = served.complete(PROMPTS[seed % 3], max_tokens=60, seed=seed, stream=True)
        return "".join(chunk.choices[0].text for chunk in stream)

    with ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(ask, range(16)))
    model = chatty.model
    for seed, text in enumerate(texts):
        assert text == model.submit(model.encode(PROMPTS[seed % 3]), 60, seed=seed).result().text


def test_prefixes_are_reused_within_a_user_and_counted_coarsely(served):
    def cached(**fields):
        usage = served.complete(list(range(10, 80)), max_tokens=1, **fields).usage
        return usage.prompt_tokens_details.cached_tokens

    before = served.metric("engram_cached_tokens_total")
    assert [cached(user=user) for user in "abab"] == [0, 0, 64, 64]
    assert [cached(user=u, extra_body={"prompt_cache_key": "team"}) for u in "cd"] == [0, 64]
    assert served.metric("engram_cached_tokens_total") == before + 3 * 64


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A bundle with no tokenizer, in which the id 9 makes NaN."""
    folder = tmp_path_factory.mktemp("bare")
    checkpoint(folder / "source", tie_word_embeddings=False)
    ed.export(folder / "source", folder / "b", verify=False)
    spoilt = np.arange(11)[:, None] == 9
    change_weight(folder / "b", "token_emb.weight", lambda weight: np.where(spoilt, np.nan, weight))
    return folder / "b"


def test_a_model_with_no_tokenizer_takes_and_gives_ids(bare):
    with serving(bare) as served, ed.load(bare, "cpu") as model:
        choice = served.complete([1, 2], temperature=0, logit_bias={"9": -100}).choices[0]
        assert [choice.token_ids] == model.generate([[1, 2]], 16, logit_bias={9: -100})
        assert choice.text == "".join(f"<{token}>" for token in choice.token_ids)
        with pytest.raises(openai.BadRequestError, match="takes ids, not text"):
            served.complete("CAT")


def test_a_failure_in_a_stream_reaches_its_client_alone(bare, turnstile):
    with serving(bare) as served:
        turnstile.release()
        stream = served.complete([1], logit_bias={"9": 100}, stream=True)
        assert next(stream).choices[0].token_ids == [9]
        turnstile.open()
        with pytest.raises(openai.APIError, match="NaN"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            served.complete([9], stream=True)
        assert served.complete([1], logit_bias={"9": -100}).usage.completion_tokens == 16


def test_models_health_and_metrics(served):
    assert [(m.id, m.max_model_len) for m in served.client.models.list()] == [(NAME, 128)]
    assert served.client.models.retrieve(NAME).id == NAME
    assert served.call("/health") == (200, {"status": "ok"})
    names = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
    before = [served.metric(f"engram_{name}") for name in names]
    served.complete([4, 5, 6], max_tokens=7, extra_body={"ignore_eos": True})
    after = [served.metric(f"engram_{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [3, 7, 1]
    assert served.metric("engram_responses_total", path="/health", status="200") >= 1
    assert served.metric("engram_tokens_per_second_count") >= 1
