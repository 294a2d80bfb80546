"""Sorting rows of any lengths into rectangular batches, of few shapes where those are replayed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from engram_deploy.runtimes.batching.results import Row

NEARBY = 32  # rows that ask for positions this close are computed at all of them
_WIDTH_MULTIPLE = 16  # CUDA's fused attention takes a mask only if its rows are aligned
_SMALL_STEP = 1024  # tokens; an estimate of the step that is too small to fill a GPU
_MEMBERS = 4  # sizes of a batch from one power of two to the next

MostRows = Callable[[int, int], int]  # given a batch's width, and how many positions it gives


@dataclass(frozen=True)
class Rectangle:
    """`families[i]` numbers the rows that take slot `i` in turn: one, and then its forks."""

    families: list[range]
    rows: int  # slots, of which the last may be idle
    width: int


@dataclass(frozen=True)
class Planner:
    padded_length: int  # the widest batch in which a row may be padded
    padding: int  # tokens; padding a batch with this many beats starting another
    buckets: bool  # whether shapes are rounded up to few

    def plan(self, rows: Sequence[Row], most_rows: MostRows) -> Iterator[Rectangle]:
        firsts = [index for index, row in enumerate(rows) if not row.forks]
        alike: dict[tuple[int, int], list[tuple[int, range]]] = defaultdict(list)
        for first, stop in zip(firsts, [*firsts[1:], len(rows)], strict=False):
            row = rows[first]
            length = (
                len(row.ids) if stop == first + 1 else max(len(r.ids) for r in rows[first:stop])
            )
            alike[row.positions.start // NEARBY, stop - first].append((length, range(first, stop)))
        for families in alike.values():
            families.sort(key=lambda entry: -entry[0])
            wanted = NEARBY + max(len(rows[i].positions) for _, own in families for i in own)
            yield from self._cut(families, wanted, most_rows)

    def width_for(self, length: int, most: int) -> int:
        """With buckets, about a thirtieth more on average, and never more than `most`."""
        if not self.buckets:
            return length
        multiple = max(_WIDTH_MULTIPLE, 1 << max(length.bit_length() - 6, 0))
        return min(length + -length % multiple, most)

    def _cut(
        self, families: list[tuple[int, range]], wanted: int, most_rows: MostRows
    ) -> Iterator[Rectangle]:
        """`families` come with their lengths, longest first."""
        start = 0
        while start < len(families):
            longest, stop, padding = families[start][0], start + 1, 0
            pads = longest <= self.padded_length
            width = self.width_for(longest, self.padded_length) if pads else longest
            most = most_rows(width, min(wanted, width))
            while stop < min(len(families), start + most):
                if (padding := padding + longest - families[stop][0]) > self.padding * pads:
                    break
                stop += 1
            count = min(self._rows_for(stop - start, width), most)
            yield Rectangle([own for _, own in families[start:stop]], count, width)
            start = stop

    def _rows_for(self, count: int, width: int) -> int:
        if not self.buckets:
            return count
        power = 1 << (count - 1).bit_length()
        return (
            power
            if power * width <= _SMALL_STEP
            else count + -count % max(power // (2 * _MEMBERS), 1)
        )
