"""What the scheduler keeps for a request."""

from collections.abc import Callable

from engram_deploy.runtimes.decoding.drafting import Draft, Drafter
from engram_deploy.runtimes.decoding.logprobs import PromptScores, TokenScore
from engram_deploy.runtimes.decoding.request import FinishReason, Piece
from engram_deploy.runtimes.decoding.sampling import Sampler
from engram_deploy.runtimes.decoding.settings import Settings
from engram_deploy.runtimes.text.streaming import TextStream


class Sequence:
    """The ids of one request so far. Only the scheduler's thread changes a running one."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        seed: tuple[int, ...],
        vocab_size: int,
        max_length: int,
        text: TextStream | None,
    ) -> None:
        self.ids, self.prompt_length, self.settings = prompt, len(prompt), settings
        self.left = settings.new_tokens_after(len(prompt), max_length)
        self.sampler = Sampler(settings, self.ids, seed, vocab_size)
        self.start = 0  # of the ids that the model sees, once they have outgrown the context
        self.cached_tokens: int | None = None
        self.scores = (
            PromptScores(prompt, settings.top_logprobs) if settings.prompt_logprobs else None
        )
        self.finished: FinishReason | BaseException | None = (
            None if self.left or self.unscored else "length"
        )
        self.cancelled = False
        self.speculates = settings.speculate
        # Shared by the sequences of one `generate`, which nobody reads until all are done.
        self.group: object | None = None
        self.on_piece: Callable[[Piece], None] | None = None
        self.on_finish: Callable[[], None] = lambda: None
        self._max_length, self._text = max_length, text
        self._drafter: Drafter | None = None
        self._slide()

    @property
    def context(self) -> list[int]:
        return self.ids[self.start :]

    @property
    def new_ids(self) -> list[int]:
        return self.ids[self.prompt_length :]

    @property
    def begun(self) -> bool:
        return len(self.ids) > self.prompt_length

    @property
    def unscored(self) -> int:
        """How many of the prompt's tokens still wait for the score that was asked for."""
        return self.scores.missing if self.scores else 0

    def append(self, token: int, score: TokenScore | None) -> None:
        settings = self.settings
        self.ids.append(token)
        self.left -= 1
        stopped, text = token in settings.stop_ids, None
        if self._text:
            may_stop = len(self.ids) - self.prompt_length > settings.min_new_tokens
            text = self._text.push(token, last=stopped or not self.left, may_stop=may_stop)
            stopped = stopped or self._text.stopped
        if self.on_piece:
            self.on_piece(Piece(token, text, *(score or (None,))))
        if stopped or not self.left:
            self.finish("stop" if stopped else "length")
        elif settings.keep_last:
            self._slide()

    def extend(self, tokens: list[int], logprobs: list[float]) -> None:
        """Appends them, up to one that ends it."""
        settings = self.settings
        is_watched = self._text or self.on_piece or settings.keep_last
        if not is_watched and len(tokens) < self.left and settings.stop_ids.isdisjoint(tokens):
            self.ids += tokens
            self.left -= len(tokens)
            return
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not self.finished:
                self.append(token, TokenScore(logprob) if settings.logprobs else None)

    def finish(self, reason: FinishReason | BaseException) -> None:
        if self.finished is None:
            self.finished, self._drafter, self._text = reason, None, None
            self.on_finish()
            # They point back at the request, which could then be freed only by the collector.
            self.on_piece, self.on_finish = None, lambda: None

    def finish_if_only_scoring(self) -> None:
        if not (self.left or self.unscored):
            self.finish("length")

    @property
    def guesses_allowed(self) -> int:
        return min(self.left - 1, self._max_length - (len(self.ids) - self.start))

    def propose(self, most: int) -> Draft:
        """Guesses at the next tokens: from a repeat or from the random numbers, if likelier."""
        if self._drafter is None:
            self._drafter = Drafter(self.ids[: self.prompt_length])
        for token in (new := self.ids[len(self._drafter) :]):
            self._drafter.append(token)
        draft = self._drafter.propose(most := min(most, self.guesses_allowed))
        if guesser := self.sampler.guesser:
            guesser.check(new)
            drawn = guesser.propose(self.ids[-1], self.sampler.uniforms(most))
            self.sampler.learning = True
            return drawn if sum(drawn.chances) > sum(draft.chances) else draft
        return draft

    def _slide(self) -> None:
        if self.settings.keep_last and len(self.ids) - self.start > self._max_length:
            self.start = len(self.ids) - self.settings.keep_last
