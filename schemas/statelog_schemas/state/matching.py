"""Which stretches two lists have in common.

The answer is that of difflib.SequenceMatcher without junk: take the longest common stretch, the earliest
of several, and do the same on either side of it. It must stay so, because importing a file again has to
give the very same records. difflib searches each side afresh, which is quadratic where there are many
short stretches. Here all stretches are found once, and taken from a heap.
"""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

# (start, end) in the old list, and then in the new one.
Span = tuple[int, int, int, int]


def unmatched_spans(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Span]:
    """What lies between the common stretches. It takes about a step for each pair of equal items."""
    candidates = list(_common_stretches(old, new))
    heapq.heapify(candidates)
    # In order, between two empty ones at the ends.
    taken: list[Span] = [(0, 0, 0, 0), (len(old), len(old), len(new), len(new))]
    starts = [0, len(old)]
    while candidates:
        negative_length, old_start, new_start = heapq.heappop(candidates)
        # No candidate is longer than a stretch already taken, so it reaches into at most one gap.
        place = bisect_right(starts, old_start)
        before, after = taken[place - 1], taken[place]
        skipped = max(0, before[1] - old_start, before[3] - new_start)
        length = min(-negative_length, after[0] - old_start, after[2] - new_start) - skipped
        if length == -negative_length:
            taken.insert(place, (old_start, old_start + length, new_start, new_start + length))
            starts.insert(place, old_start)
        elif length > 0:
            heapq.heappush(candidates, (-length, old_start + skipped, new_start + skipped))
    gaps = ((before[1], after[0], before[3], after[2]) for before, after in pairwise(taken))
    return [gap for gap in gaps if gap[0] < gap[1] or gap[2] < gap[3]]


def _common_stretches(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Each one that cannot be extended, as minus its length and its start in both lists."""
    places = defaultdict(list)
    for position, item in enumerate(new):
        places[item].append(position)
    for old_start, item in enumerate(old):
        for new_start in places.get(item, ()):
            if old_start and new_start and old[old_start - 1] == new[new_start - 1]:
                continue
            length, room = 1, min(len(old) - old_start, len(new) - new_start)
            while length < room and old[old_start + length] == new[new_start + length]:
                length += 1
            yield -length, old_start, new_start
