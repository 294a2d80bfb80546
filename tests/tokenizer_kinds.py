"""Small tokenizers, one of each layout that genomic and text models ship."""

from itertools import product

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.huggingface_models import byte_tokenizer

CODONS = ["".join(letters) for letters in product("ACGT", repeat=3)]


def numbered(*words):
    return {word: index for index, word in enumerate(words)}


def words(vocabulary, splitter):
    tokenizer = Tokenizer(models.WordLevel(numbered("[UNK]", *vocabulary), "[UNK]"))
    tokenizer.pre_tokenizer = splitter
    return tokenizer


def pieces_of(length):
    return pre_tokenizers.Split(Regex(f".{{1,{length}}}"), "isolated")


def merges():
    """It has no unknown token, and closes each text."""
    vocabulary = numbered("<bos>", "<eos>", *"ACGT", "AC", "GT")
    tokenizer = Tokenizer(models.BPE(vocabulary, [("A", "C"), ("G", "T")]))
    tokenizer.add_special_tokens(["<bos>", "<eos>"])
    ends = [("<bos>", 0), ("<eos>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A <eos>", None, ends)
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def byte_fallback():
    """As Llama 2 and Mistral have it."""
    special, raw = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = numbered(*special, *raw, *"▁abc", "▁a")
    model = models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(special)
    marks = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence(list(marks))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer


def word_pieces():
    vocabulary = numbered("[UNK]", *"acgt.", *(f"##{letter}" for letter in "acgt"))
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    return tokenizer


def unigram():
    pieces = [(piece, -1.0) for piece in ("<unk>", "▁", *"ACGT", "▁AC", "GT")]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


KINDS = {
    "letters": lambda: words("ACGT", pieces_of(1)),
    "both cases": lambda: words("ACGTacgt", pieces_of(1)),
    "codons": lambda: words(CODONS, pieces_of(3)),
    "whole codons": lambda: words(CODONS, pre_tokenizers.Split(Regex("..."), "removed", True)),
    "spaced codons": lambda: words(CODONS, pre_tokenizers.Whitespace()),
    "spaced codons and letters": lambda: words([*CODONS, *"ACGT"], pre_tokenizers.Whitespace()),
    "merges": merges,
    "word pieces": word_pieces,
    "unigram": unigram,
    "bytes": byte_tokenizer,
    "byte fallback": byte_fallback,
}
