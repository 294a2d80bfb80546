"""A tokenizer that runs in Python, rebuilt as a tokenizer.json.

Genomic models often have one. Most take the longest token that fits at each place.
"""

import random
import re
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

_MAX_TOKENS = 1 << 15  # all of them go into one regular expression
_PROBES = 20


def rebuilt(original: Any) -> Tokenizer | None:
    """None for one that is plainly of another kind. The caller compares what the two give."""
    vocabulary, unknown = original.get_vocab(), original.unk_token
    if len(vocabulary) > _MAX_TOKENS or unknown not in vocabulary:
        return None
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unknown))
    longest_first = "|".join(map(re.escape, sorted(vocabulary, key=len, reverse=True)))
    # A run of unknown letters is either one unknown token, or one for each letter.
    is_lettered = len(_bare_ids(original, "\u2603\u2603")) == 2
    pattern = Regex(longest_first + "|." * is_lettered)
    steps: list[Any] = [] if _bare_ids(original, " ") else [pre_tokenizers.WhitespaceSplit()]
    steps.append(pre_tokenizers.Split(pattern, "isolated"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.Fuse()
    tokenizer.add_special_tokens([t for t in original.all_special_tokens if t in vocabulary])
    ordinary = _ordinary(original)
    framed = original.convert_ids_to_tokens(original(ordinary[0])["input_ids"]) if ordinary else []
    if not ordinary or framed.count(ordinary[0]) != 1:
        return None
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["$A" if token == ordinary[0] else token for token in framed],
        special_tokens=[(token, vocabulary[token]) for token in set(framed) - {ordinary[0]}],
    )
    return tokenizer


def own_probes(original: Any) -> list[str]:
    """Texts of its own tokens and of their letters, on which another rule would show."""
    rng, words = random.Random(0), _ordinary(original)
    letters = sorted(set("".join(words)))
    return [
        "".join(rng.choices(parts, k=count))
        for parts in (words, letters)
        for count in range(1, 10 * _PROBES, 10)
    ]


def _ordinary(original: Any) -> list[str]:
    return sorted(
        set(original.get_vocab()) - set(original.all_special_tokens), key=lambda t: (len(t), t)
    )


def _bare_ids(original: Any, text: str) -> list[int]:
    return original(text, add_special_tokens=False)["input_ids"]
