"""Applying a chat template. It comes with the model, so it is rendered in Jinja's sandbox."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import to_jsonable_python

from engram_deploy.errors import InputError
from engram_deploy.models.spec import ChatSpec

MAX_CHAT_CHARACTERS = 1 << 26
Messages = Sequence[Any]  # dicts, dataclasses or pydantic models
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # names for one thing
# transformers acts on these itself, so as variables of the template they would do nothing.
_NOT_VARIABLES = {
    *("chat_template", "continue_final_message", "sanitize_control_tokens", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict"),
}


def render_chat(chat: ChatSpec, messages: Messages, /, tools: Any = None, **given: Any) -> str:
    """The conversation as the model reads it, ending where the assistant's reply begins."""
    if refused := sorted(given.keys() & _NOT_VARIABLES):
        raise InputError(f"{refused[0]} is an option of transformers that encode_chat lacks.")
    try:
        # A template gets plain data only, since the sandbox would let it call an object's methods.
        messages, tools, given = to_jsonable_python(
            [messages, tools, given], inf_nan_mode="constants"
        )
    except ValueError as error:
        raise InputError(f"Messages, tools and variables must be JSON data: {error}.") from None
    if not (_is_list_of_dicts(messages) and messages and all("role" in m for m in messages)):
        raise InputError('Give messages as a list of {"role": ..., "content": ...}.')
    if tools is not None and not _is_list_of_dicts(tools):
        raise InputError("Give tools as a list of JSON schemas.")
    template = chat.template if tools is None else chat.tool_template or chat.template
    variables = chat.tokens | {
        "add_generation_prompt": True,
        "documents": None,
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        **given,
        "messages": list(map(_normalized, messages)),
        "tools": tools,
    }
    pieces, size = [], 0
    try:
        for piece in _compiled(template).generate(variables):
            if (size := size + len(piece)) > MAX_CHAT_CHARACTERS:
                _refuse(f"it wrote over {MAX_CHAT_CHARACTERS:,} characters")
            pieces.append(piece)
    except Exception as error:  # a template can raise anything
        raise InputError(f"The chat template failed: {error}") from None
    return "".join(pieces)


@lru_cache(8)
def _compiled(template: str) -> Template:
    # These settings and helpers are the ones that templates are written against.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = _to_json
    # transformers' own tag marks the text to train on, and prints its body.
    return jinja.from_string(
        re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template)
    )


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _normalized(message: dict[str, Any]) -> dict[str, Any]:
    """As transformers passes it: without fields that are None, which a template would print."""
    fields = {name: value for name, value in message.items() if value is not None}
    if given := [fields[name] for name in _REASONING_FIELDS if name in fields]:
        return {"thinking": given[0]} | fields | {"reasoning_content": given[0]}
    return fields


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
