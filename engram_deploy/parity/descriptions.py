"""Comparing what a bundle says of its model and its text with what the source says."""

from tokenizers import Tokenizer

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.tokenizer import PROBES, parse_tokenizer, probe_ids
from engram_deploy.checkpoints import Checkpoint
from engram_deploy.checkpoints.encoders import LiveEncoder
from engram_deploy.checkpoints.text import Text
from engram_deploy.errors import listing
from engram_deploy.models.spec import ModelSpec

_WORDS_IN_A_PROBE = 64


def differences(bundle: Bundle, spec: ModelSpec, source: Checkpoint) -> list[str]:
    """Names the cause behind a divergence, and catches those that logits cannot show."""
    names = _of_model(spec, source.spec) + _of_text(bundle, source.text)
    return _as_problems(names)


def encoder_differences(bundle: Bundle, source: LiveEncoder) -> list[str]:
    """A live module may bring no labels and no mask id. Then they cannot differ."""
    ours, theirs = bundle.manifest.model.head, source.head
    names = _of_text(bundle, source.text)
    if ours.labels and theirs.labels and source.is_saved:
        names += ["the labels"] * ((ours.labels, ours.problem) != (theirs.labels, theirs.problem))
    names += ["the mask id"] * (len({ours.mask_id, theirs.mask_id} - {None}) > 1)
    return _as_problems(names)


def text_differences(bundle: Bundle, source: Text) -> list[str]:
    return _as_problems(_of_text(bundle, source))


def _as_problems(names: list[str]) -> list[str]:
    return [f"The bundle and the source differ in {listing(names, 8)}."] if names else []


def _of_model(bundle: ModelSpec, source: ModelSpec) -> list[str]:
    names = [n for n, value in bundle if value != getattr(source, n) and n != "max_seq_len"]
    if "engram" in names and bundle.engram and source.engram:
        names.remove("engram")
        names += [
            "the Engram layers or their hash constants (is the seed right?)"
            if name == "layers"
            else f"engram.{name}"
            for name, value in bundle.engram
            if value != getattr(source.engram, name)
        ]
    return names


def _of_text(bundle: Bundle, source: Text) -> list[str]:
    ours, theirs = bundle.manifest.text, source.spec
    names = []
    for name in "stop_ids", "banned_ids", "banned_first_ids":
        own, other = (sorted(set(getattr(side, name))) for side in (ours, theirs))
        if own != other:
            names.append(f"the {name.replace('_', ' ')} ({own!s:.60} against {other!s:.60})")
    names += ["the repetition penalty"] * (ours.repetition_penalty != theirs.repetition_penalty)
    content = bundle.read_tokenizer()
    # A live module brings no tokenizer, so one side may take only ids. Then nothing can differ.
    if not ((ours.alphabet or content) and (theirs.alphabet or source.tokenizer)):
        return names
    if ours.alphabet or theirs.alphabet:
        return names + ["the alphabet"] * (ours.alphabet != theirs.alphabet)
    assert content and source.tokenizer
    if content != source.tokenizer:
        try:
            same = _alike(parse_tokenizer(content), parse_tokenizer(source.tokenizer))
        except ValueError:
            same = False
        names += ["the tokenizer"] * (not same)
    if ours.chat and theirs.chat:  # an earlier format kept fewer of the template's tokens
        used = ours.chat.template + (ours.chat.tool_template or "")
        chats = [
            chat.model_copy(update={"tokens": {k: v for k, v in chat.tokens.items() if k in used}})
            for chat in (ours.chat, theirs.chat)
        ]
        return names + ["the chat template"] * (chats[0] != chats[1])
    return names + ["the chat template"] * (ours.chat != theirs.chat)


def _alike(ours: Tokenizer, theirs: Tokenizer) -> bool:
    """By what they do, since one tokenizer can be written in several ways."""
    if (vocabulary := theirs.get_vocab()) != ours.get_vocab():
        return False
    ids, size = sorted(vocabulary.values()), _WORDS_IN_A_PROBE
    runs = [ids[start : start + size] for start in range(0, len(ids), size)]
    if ours.decode_batch(runs) != theirs.decode_batch(runs):
        return False
    texts = [*PROBES, *theirs.decode_batch(runs, skip_special_tokens=False)]
    return all(probe_ids(ours, text) == probe_ids(theirs, text) for text in texts)
