"""Writing a choice as OpenAI's completions and chat do, whole or a part at a time."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import Any, ClassVar

from engram_deploy.runtimes import Model, Piece
from engram_deploy.runtimes.text.alphabet import Alphabet
from engram_deploy.server.generation import Choice
from engram_deploy.server.schemas import CompletionBody, GenerationBody

Json = dict[str, Any]


class TokenTexts:
    """A model with no tokenizer has its ids written out, as in `<12><7>`."""

    def __init__(self, model: Model) -> None:
        self.is_real, self.codec = model.codec is not None, model.codec or Alphabet({})
        self.text: Callable[[int], str | None] = lru_cache(1 << 16)(self.codec.token_text)

    def name(self, token: int) -> str:
        return self.text(token) or f"token_id:{token}"


class ChoiceWriter:
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, choice: Choice, body: GenerationBody, texts: TokenTexts) -> None:
        self._choice, self._body, self._texts = choice, body, texts
        self._first = True

    def opening(self) -> Json | None:
        """A part that a stream starts with, before any token."""
        return None

    def write(self, pieces: list[Piece]) -> Json | None:
        """The next part of the choice, or None if `pieces` show a reader nothing yet."""
        body, texts, ids = self._body, self._texts, [piece.id for piece in pieces]
        text = "".join(p.text or "" for p in pieces) if texts.is_real else texts.codec.decode(ids)
        with_ids = body.return_token_ids or not texts.is_real
        finish_reason = self._choice.finish_reason
        if not (text or with_ids or finish_reason or body.top_count is not None):
            return None
        fields = {"index": self._choice.index, **self._content(text, pieces)}
        self._first = False
        return fields | {"finish_reason": finish_reason} | ({"token_ids": ids} if with_ids else {})

    def _content(self, text: str, pieces: list[Piece]) -> Json:
        raise NotImplementedError


class CompletionWriter(ChoiceWriter):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    _body: CompletionBody

    def _content(self, text: str, pieces: list[Piece]) -> Json:
        echoes = self._first and self._body.echo
        echoed, offsets = self._echo() if echoes else ("", [])
        if self._body.logprobs is None:
            return {"text": echoed + text, "logprobs": None}
        prompt, name = self._choice.prompt.ids, self._texts.name
        if self._first:
            # A piece's own text is held back while it may begin a stop string, so is no guide.
            self._decode, self._offset = self._texts.codec.decoder(after=prompt), len(echoed)
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(self._decode(piece.id))
        if echoes:
            pieces = [Piece(prompt[0], None, None), *self._choice.request.prompt_pieces(), *pieces]
        logprobs = {
            "tokens": [name(piece.id) for piece in pieces],
            "token_logprobs": [piece.logprob for piece in pieces],
            "top_logprobs": list(map(self._top, pieces)),
            "text_offset": offsets,
        }
        return {"text": echoed + text, "logprobs": logprobs}

    def _echo(self) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts in that."""
        prompt, codec = self._choice.prompt, self._texts.codec
        if prompt.text is not None and prompt.tokens is not None:
            ends = [0] * len(codec.start_ids) + prompt.tokens.spans[:, 1].tolist()
            return prompt.text, [0, *ends[:-1]]
        parts = list(map(codec.decoder(after=[]), [*prompt.ids, None]))
        return "".join(parts), [0, *accumulate(map(len, parts[:-2]))]

    def _top(self, piece: Piece) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one. Of two with one text, the likelier stays."""
        if piece.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*piece.top_logprobs, (piece.id, piece.logprob)):
            top.setdefault(self._texts.name(token), logprob)
        return top


class ChatWriter(ChoiceWriter):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Json:
        # OpenAI's client counts a first part's log-probabilities twice, so that part has none.
        delta = {"role": "assistant", "content": ""}
        return {
            "index": self._choice.index,
            "delta": delta,
            "logprobs": None,
            "finish_reason": None,
        }

    def _content(self, text: str, pieces: list[Piece]) -> Json:
        logprobs = None
        if self._body.top_count is not None:
            entries = [
                self._entry(piece.id, piece.logprob)
                | {"top_logprobs": [self._entry(*other) for other in piece.top_logprobs]}
                for piece in pieces
            ]
            logprobs = {"content": entries}
        if self._body.stream:
            return {"delta": {"content": text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": text}, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float | None) -> Json:
        text = self._texts.text(token)
        spelt = None if text is None else list(text.encode())
        return {"token": self._texts.name(token), "logprob": logprob, "bytes": spelt}
