"""Gathering a job's input into groups of a bounded size."""

from collections.abc import Callable, Iterable, Iterator


def groups[Item](
    items: Iterable[Item], tokens: Callable[[Item], int], most_tokens: int, most_items: int
) -> Iterator[list[Item]]:
    """Consecutive items. A group's count times its longest is within bounds, unless it is 1."""
    group: list[Item] = []
    longest = 0
    for item in items:
        longest = max(longest, size := tokens(item))
        if group and (len(group) == most_items or (len(group) + 1) * longest > most_tokens):
            yield group
            group, longest = [], size
        group.append(item)
    if group:
        yield group
