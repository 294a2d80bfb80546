"""The generation loop."""

from collections.abc import Collection, Iterator

from engram_deploy.runtimes.batch import Batch
from engram_deploy.runtimes.sampling import Sampler


def generate_tokens(
    batch: Batch,
    prompts: list[list[int]],
    samplers: list[Sampler],
    max_new_tokens: int,
    stop_ids: Collection[int],
) -> Iterator[tuple[int, int]]:
    """Yields `(prompt's index, new id)`. A row that finishes takes the next waiting prompt."""
    waiting = iter(range(len(prompts)))
    owners = [next(waiting, None) for _ in batch.lengths]
    pending = [[] if owner is None else prompts[owner] for owner in owners]
    while any(pending):
        logits = batch.feed(pending)
        for row, (owner, length) in enumerate(zip(owners, batch.lengths, strict=True)):
            if owner is None:
                continue
            token = samplers[owner].draw(logits[row])
            yield owner, token
            pending[row] = [token]
            if token in stop_ids or length + 1 - len(prompts[owner]) == max_new_tokens:
                batch.rewind(row, 0)
                owners[row] = successor = next(waiting, None)
                pending[row] = [] if successor is None else prompts[successor]
