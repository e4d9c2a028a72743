"""Carries out a whole schedule some columns at a time, so that the stages of all ranks stay small and in the cache.

Where every move keeps its elements' offsets, as in an all-reduce of one chunk, no column depends on another.
"""

from collections.abc import Sequence

from cannsim_perf.comm.schedule import Move, Round


def by_columns(rounds: Sequence[Round], width: int) -> dict[int, list[Move]] | None:
    """The moves in their order, by the first of their `width` columns; or None if some move shifts its elements."""
    blocks: dict[int, list[Move]] = {}
    cuts: dict[int, list[tuple[list[Move], list[tuple[int, int, int]]]]] = {}  # Many moves share their segments.
    for moves in rounds:
        for move in moves:
            if (parts := cuts.get(id(move.segments))) is None:
                if any(start != at for start, at, _ in move.segments):
                    return None
                pieces: dict[int, list[tuple[int, int, int]]] = {}
                for start, _, count in move.segments:
                    for first in range(start - start % width, start + count, width):
                        low = max(first, start)
                        pieces.setdefault(first, []).append((low, low, min(first + width, start + count) - low))
                parts = cuts[id(move.segments)] = [(blocks.setdefault(at, []), own) for at, own in pieces.items()]
            if len(parts) == 1:
                parts[0][0].append(move)
            else:
                for block, own in parts:
                    block.append(move._replace(segments=own))
    return blocks
