"""A request's text as it is made, cut off at the first stop string."""

from engram_deploy.runtimes.text.codec import Codec


class TextStream:
    """Text that may turn out to begin a stop string is held back until it is known not to."""

    def __init__(self, codec: Codec, prompt: list[int], stops: tuple[str, ...]) -> None:
        self._decode, self._stops = codec.decoder(after=prompt), stops
        self._held = ""
        self.stopped = False

    def push(self, token: int, *, last: bool, may_stop: bool) -> str:
        """The text that can be shown now. After the `last` token, nothing is held back."""
        known = len(self._held)
        text = self._held + self._decode(token) + (self._decode(None) if last else "")
        if may_stop:  # only a string that this token completes
            starts = [text.find(stop, max(0, known + 1 - len(stop))) for stop in self._stops]
            if found := [start for start in starts if start >= 0]:
                self.stopped = True
                return text[: min(found)]
        shown = len(text) if last else self._undecided(text)
        self._held = text[shown:]
        return text[:shown]

    def _undecided(self, text: str) -> int:
        """Where the longest end of `text` starts that more text could make into a stop string."""
        for start in range(len(text) if self._stops else 0):
            end = text[start:]
            if any(len(stop) > len(end) and stop.startswith(end) for stop in self._stops):
                return start
        return len(text)
