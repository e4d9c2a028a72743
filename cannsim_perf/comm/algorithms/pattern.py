"""What an algorithm is, and what can be derived from its all-gather."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# Sender, receiver, and the members whose pieces go. Members are numbered from 0.
Send = tuple[int, int, Sequence[int]]
Pattern = list[list[Send]]

BY_PIECES = frozenset(
    {
        "all_reduce",
        "all_gather",
        "all_gather_v",
        "reduce_scatter",
        "reduce_scatter_v",
        "broadcast",
        "reduce",
        "scatter",
        "barrier",
    }
)
ALL_TO_ALL = frozenset({"all_to_all", "all_to_all_v"})


class Algorithm(NamedTuple):
    name: str
    all_gather: Callable[[int], Pattern]
    collectives: frozenset[str] = BY_PIECES
    # Among how many of the first members to divide a buffer, where the collective leaves that open.
    holders: Callable[[int], int] = lambda members: members
    both_ways: bool = False  # Half of the data takes the mirror image of the pattern.


def mirrored(pattern: Pattern, members: int) -> Pattern:
    return [
        [(-a % members, -b % members, [-each % members for each in pieces]) for a, b, pieces in sends]
        for sends in pattern
    ]


def towards(pattern: Pattern, root: int, members: int) -> Pattern:
    """The sends by which the pieces reach `root`."""
    awaited_at = [root] * members
    kept: Pattern = []
    for sends in reversed(pattern):
        needed: list[Send] = [(a, b, own) for a, b, sent in sends if (own := [p for p in sent if awaited_at[p] == b])]
        for sender, _, pieces in needed:
            for piece in pieces:
                awaited_at[piece] = sender
        kept.append(needed)
    return kept[::-1]
