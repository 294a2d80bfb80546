import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

import engram_deploy as ed
from engram_deploy.runtimes.text.subwords import Subwords
from tests.tokenizer_kinds import KINDS

WITH_BYTES = ["bytes", "byte fallback"]
TEXTS = st.text(st.sampled_from("ab c\n.é猫😀\ufffd"), max_size=12)


@cache
def codec_of(kind):
    return Subwords(KINDS[kind](), continues=True)


def tokens_of(kind, text):
    return [codec_of(kind).tokenizer.id_to_token(i) for i in codec_of(kind).encode(text)]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("letters", "acGT", "A C G T"),
        ("both cases", "acGT", "a c G T"),
        ("letters", "A[UNK]", None),
        ("codons", "atgGCG", "ATG GCG"),
        ("spaced codons", "ATGGCGtta", "ATG GCG TTA"),
        ("spaced codons", "ATG TGG\nGGC", "ATG TGG GGC"),
        ("spaced codons and letters", "ATGGC A", "ATG G C A"),
        ("merges", "acgTT", "<bos> AC GT T"),
        ("merges", "", "<bos>"),
        ("merges", "a<eos>c", "<bos> A <eos> C"),
        ("word pieces", "CAT", "c ##a ##t"),
        ("byte fallback", "aB<unk>", "<s> ▁a <0x42> <unk>"),
    ],
)
def test_the_ids_of_a_text(kind, text, expected):
    if expected is None:  # it was not declared a special token
        with pytest.raises(ed.InputError, match="position 2"):
            tokens_of(kind, text)
    else:
        assert tokens_of(kind, text) == expected.split()


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("merges", "ACNNGT", "'NN' at position 3 is not in"),
        ("merges", "AC GT", "' ' at position 3"),
        ("letters", "ACé", "position 3"),
        ("codons", "ACGTTGC", "'C' at position 7.*multiple of k"),
        ("whole codons", "ACGTT", "'TT' at position 4"),
        ("spaced codons", "ACGTTGCA", "'CA' at position 7"),
        ("word pieces", "cat dog", "'do' at position 5"),
        ("unigram", "ACXGT", "'X' at position 3"),
        ("bytes", "a\udc80", "position 2"),
    ],
)
def test_what_has_no_id_is_named(kind, text, message):
    with pytest.raises(ed.InputError, match=message):
        codec_of(kind).encode(text)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in WITH_BYTES])
@given(text=st.text("ACGTacgt", max_size=9) | st.text("ACGTacN é", max_size=9))
def test_every_letter_reaches_the_model_or_is_refused(kind, text):
    try:
        tokens = tokens_of(kind, text)
    except ed.InputError:
        assert set(text) - set("ACGTacgt") or ("codons" in kind and len(text) % 3)
    else:
        letters = "".join(tokens).removeprefix("<bos>").translate(dict.fromkeys(map(ord, "#▁")))
        assert letters.upper() == text.upper().replace(" ", "")


def test_a_byte_that_the_vocabulary_lacks_is_not_dropped():
    fields = json.loads(KINDS["bytes"]().to_str())
    del fields["model"]["vocab"]["«"]  # the last byte of 猫
    with pytest.raises(ed.InputError, match="'猫' at position 3"):
        Subwords(Tokenizer.from_str(json.dumps(fields)), True).encode("a 猫 cat")


def test_a_model_that_continues_nothing_keeps_its_end_token():
    assert Subwords(KINDS["merges"](), continues=False).encode("A") == [0, 2, 1]


def streamed(codec, prompt, ids):
    return "".join(map(codec.decoder(prompt), [*ids, None]))


@pytest.mark.parametrize("kind", WITH_BYTES)
@settings(max_examples=150)
@given(text=TEXTS, data=st.data())
def test_text_comes_back_whole_wherever_the_prompt_ends(kind, text, data):
    codec = codec_of(kind)
    ids = codec.encode(text)
    assert ids == codec.tokenizer.encode(text).ids and streamed(codec, [], ids) == text
    cut = data.draw(st.integers(0, len(ids)))
    if "\ufffd" not in text:  # the character in which the prompt ends is the answer's
        shown = streamed(codec, [], ids[:cut]).rstrip("\ufffd")
        assert shown + streamed(codec, ids[:cut], ids[cut:]) == text


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(data=st.data())
def test_decoding_takes_any_ids_and_never_repeats_the_prompt(kind, data):
    codec = codec_of(kind)
    tokenizer, size = codec.tokenizer, codec.tokenizer.get_vocab_size()
    any_ids = st.lists(st.integers(0, size + 2), max_size=20)
    prompt, ids = data.draw(any_ids), data.draw(any_ids)
    assert codec.decode(ids) == streamed(codec, [], ids)
    # What the new ids spell alone. Of a broken character, the bytes may go either way.
    own = "".join(tokenizer.decode([token]) for token in ids)
    plain = [c for c in streamed(codec, prompt, ids) if c.isascii() and c not in " #"]
    assert plain == [c for c in own if c.isascii() and c not in " #"] or kind == "byte fallback"
    assert all(plain.count(c) <= own.count(c) for c in plain)


def test_a_long_run_of_invalid_bytes_is_decoded_in_linear_time(monkeypatch):
    codec, decoded = codec_of("byte fallback"), []
    step = codec.decoder([])
    decode = step.__self__._decode
    monkeypatch.setattr(step.__self__, "_decode", lambda ids: decoded.extend(ids) or decode(ids))
    ids = [codec.tokenizer.token_to_id("<0xF0>")] * 5000
    assert "".join(map(step, [*ids, None])) == "\ufffd" * 5000 and len(decoded) < 5 * 5000


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.text("ACGTacgtN é", max_size=9), min_size=1, max_size=5), st.booleans())
def test_texts_in_bulk_get_the_tokens_that_they_get_alone(kind, texts, substitutes):
    codec = codec_of(kind)
    for text, found in zip(texts, codec.tokens_of_all(texts, substitutes), strict=True):
        alone = codec.substituted(text) if substitutes else codec.tokens(text)
        assert (found.ids.tolist(), found.spans.tolist()) == (
            alone.ids.tolist(),
            alone.spans.tolist(),
        )


def test_only_a_tokenizer_that_never_joins_letters_is_read_from_a_table():
    def has_table(tokenizer):
        return Subwords(tokenizer, continues=False).letter_ids("ACGT") is not None

    assert [kind for kind, make in KINDS.items() if has_table(make())] == ["letters", "both cases"]
    joining, replacing = KINDS["letters"](), KINDS["letters"]()
    joining.add_tokens(["GATTACA"])
    replacing.normalizer = normalizers.Replace("GATTACA", "A")
    assert not has_table(joining) and not has_table(replacing)
