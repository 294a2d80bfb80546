"""A request's text, ids or messages as checked ids."""

from dataclasses import dataclass
from typing import Any

from engram_deploy.errors import InputError
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.inputs import checked_ids
from engram_deploy.runtimes.text.codec import Tokens
from engram_deploy.server.failures import ApiError
from engram_deploy.server.schemas import ChatBody
from engram_deploy.server.settings import CHARACTERS_A_TOKEN


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # with any start and end tokens
    text: str | None = None
    tokens: Tokens | None = None  # the text's own


def read_prompts(
    model: Model, value: Any, param: str, most: int, substitutes: bool = False
) -> list[Prompt]:
    """`value` is a text, a list of ids, or a list of up to `most` of either.

    With `substitutes`, the tokenizer's unknown token stands for letters that it lacks.
    """
    is_list = isinstance(value, list) and value and isinstance(value[0], str | list)
    if len(items := value if is_list else [value]) > most:
        message = f"This request may have up to {most:,} entries in {param}, not {len(items):,}."
        raise ApiError(400, message, param)
    prompts = []
    for index, item in enumerate(items):
        label = f"{param}[{index}]" if is_list else param
        if isinstance(item, str):
            prompts.append(_from_text(model, item, label, param, substitutes=substitutes))
        elif isinstance(item, list):
            _check_length(model, len(item), label, param)
            prompts.append(Prompt(checked_ids(item, model.vocab_size, label)))
        else:
            raise ApiError(400, f"{label} must be a text or a list of ids.", param)
    return prompts


def read_chat(model: Model, body: ChatBody) -> Prompt:
    chat, messages = model.bundle.manifest.text.chat, [dict(message) for message in body.messages]
    if chat and "developer" not in chat.template:  # OpenAI's later name for the same role
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    text = model.chat_text(messages, None, body.chat_template_kwargs)
    return _from_text(model, text, "The conversation", "messages", bare=True)


def too_long(message: str, param: str) -> ApiError:
    return ApiError(400, message, param, "context_length_exceeded")


def _from_text(
    model: Model, text: str, label: str, param: str, bare: bool = False, substitutes: bool = False
) -> Prompt:
    codec = model.text_codec()
    if len(text) > (most := CHARACTERS_A_TOKEN * model.max_length):
        raise too_long(
            f"{label} has {len(text):,} characters. The limit for this model's context of "
            f"{model.max_length:,} tokens is {most:,}.",
            param,
        )
    try:
        tokens = codec.known_tokens(text, substitutes)
    except InputError as error:
        raise ApiError(400, f"{label}: {error}", param) from None
    ids = tokens.ids.tolist() if bare else codec.framed(tokens.ids.tolist())
    _check_length(model, len(ids), label, param)
    return Prompt(ids, text, tokens)


def _check_length(model: Model, length: int, label: str, param: str) -> None:
    if not length:
        raise ApiError(400, f"{label} is empty: the model needs at least one token.", param)
    if length > model.max_length:
        message = f"{label} has {length:,} tokens, but the context holds {model.max_length:,}."
        raise too_long(message, param)
