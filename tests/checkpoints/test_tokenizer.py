import json
import re
from itertools import product

import pytest
import transformers

import engram_deploy as ed
from engram_deploy.bundle.tokenizer import parse_tokenizer
from engram_deploy.checkpoints import read_checkpoint
from engram_deploy.checkpoints.tokenizer import from_transformers
from tests.huggingface_models import save_model
from tests.tokenizer_kinds import KINDS

NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
CHAT = {"chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"}
TURN = {"content": "<turn>", "special": True, "normalized": False}


@pytest.fixture
def source(tmp_path):
    save_model(tmp_path / "source")
    KINDS["byte fallback"]().save(str(tmp_path / "source/tokenizer.json"))
    return tmp_path / "source"


def write(folder, encoding="utf-8", **files):
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields), encoding)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": CHAT, "special_tokens_map": NAMES},
        {"tokenizer_config": CHAT | NAMES | {"added_tokens_decoder": {"264": TURN}}},
        {"tokenizer_config": CHAT | NAMES, "added_tokens": {"<turn>": 264}},
        {"tokenizer_config": CHAT | {"tokenizer_class": "LlamaTokenizer", "legacy": False}},
        {"tokenizer_config": CHAT | {"tokenizer_class": "LlamaTokenizer", "legacy": True}},
    ],
    ids=range(5),
)
def test_ids_follow_the_side_files_as_in_transformers(source, tmp_path, files):
    write(source, **files)
    theirs, text = transformers.AutoTokenizer.from_pretrained(source), "a<turn>ab c"
    write(source, "utf-8-sig", **files)  # which transformers itself could not read
    model = ed.load(ed.export(source, tmp_path / "b", verify=False).path, "cpu")
    assert model.encode(text) == theirs(text).input_ids
    messages = [{"role": "user", "content": text}]
    assert model.encode_chat(messages) == theirs.apply_chat_template(messages)["input_ids"]


def test_a_tokenizer_with_no_tokenizer_json(source, tmp_path):
    KINDS["bytes"]().model.save(str(source))
    (source / "tokenizer.json").unlink()
    write(source, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    model = ed.load(ed.export(source, tmp_path / "b", verify=False).path, "cpu")
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    assert model.encode("The café 猫") == theirs("The café 猫").input_ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "code of its own"),
        (NAMES | {"split_special_tokens": True}, "differently"),
        ({"tokenizer_class": "ByT5Tokenizer"}, "runs in Python"),
    ],
)
def test_what_a_bundle_cannot_repeat_is_refused(source, settings, message):
    write(source, tokenizer_config=settings)
    with pytest.raises(ed.CheckpointError, match=message):
        assert read_checkpoint(source).text


@pytest.mark.parametrize(
    ("files", "difference"),
    [
        ({"tokenizer_config": CHAT | NAMES | {"model_max_length": 9}}, None),
        ({"generation_config": {"eos_token_id": [2, 7]}}, "the stop ids"),
        ({"generation_config": {"repetition_penalty": 2}}, "the repetition penalty"),
        ({"tokenizer_config": NAMES | {"chat_template": "other"}}, "the chat template"),
        ({"added_tokens": {"<turn>": 264}}, "the tokenizer"),
        (
            {"tokenizer_config": CHAT | NAMES | {"tokenizer_class": "LlamaTokenizer"}},
            "the tokenizer",
        ),
    ],
)
def test_verify_compares_the_text_settings(source, tmp_path, files, difference):
    write(source, tokenizer_config=CHAT | NAMES)
    ed.export(source, tmp_path / "b", max_length=4, verify=False)
    write(source, **files)
    report = ed.verify(tmp_path / "b", source, backend="cpu")
    assert report.passed == (difference is None) and (difference or "") in str(report)


class Kmers(transformers.PreTrainedTokenizer):
    """As a genomic model's own code has it: 3-mers, and single letters where none fits."""

    def __init__(self, overlapping=False):
        words = ["<unk>", "<s>", "<mask>", *"ACGT", *map("".join, product("ACGT", repeat=3))]
        self.words, self.overlapping = words, overlapping
        super().__init__(unk_token="<unk>", bos_token="<s>", mask_token="<mask>")

    vocab_size = property(lambda self: len(self.words))

    def get_vocab(self):
        return {word: index for index, word in enumerate(self.words)}

    def _tokenize(self, text):
        return re.findall(r"(?=([ACGT]{3}))" if self.overlapping else r"[ACGT]{3}|\S", text)

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 0)

    def _convert_id_to_token(self, index):
        return self.words[index]

    def build_inputs_with_special_tokens(self, first, second=None):
        return [1, *first]


def test_a_tokenizer_in_python_is_rebuilt_only_if_it_gives_the_same_ids():
    built, text = from_transformers(Kmers(), "here"), "ACGTTNGC<mask>AAATC"
    assert parse_tokenizer(built.content).encode(text).ids == Kmers()(text).input_ids
    assert built.mask_id == 2
    with pytest.raises(ed.CheckpointError, match="runs in Python"):
        from_transformers(Kmers(overlapping=True), "here")
