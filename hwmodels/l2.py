"""Which lines of global memory are in L2.

The policy is least recently used, fully associative and write-back. A write takes lines without
fetching them; dirty lines reach HBM when they are evicted, at the cost of the access that evicts them.
Recency is kept per access, not per line, so an access of any size takes a few array operations,
and one that repeats an earlier access takes none.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Lines = NDArray[np.int32]


class Traffic(NamedTuple):
    """What one access costs HBM."""

    fetched_bytes: int
    written_back_bytes: int


_NO_TRAFFIC = Traffic(0, 0)


class L2Cache:
    def __init__(self, capacity_bytes: int, line_bytes: int) -> None:
        self._capacity_lines = capacity_bytes // line_bytes
        self._line_bytes = line_bytes
        # Each line holds the stamp of its last access: even if clean, odd if dirty, 0 if never cached.
        self._stamps: dict[Hashable, Lines] = {}
        self._lines_of_stamp: OrderedDict[int, int] = OrderedDict()  # Those still in the cache, oldest first.
        self._whole: dict[Hashable, int] = {}  # Regions whose lines are exactly those of one stamp.
        self._region_of_stamp: dict[int, Hashable] = {}
        self._newest = 0
        self._resident_lines = 0

    def access(
        self, block: Hashable, block_bytes: int, offset: int, runs: list[tuple[int, int]], write: bool
    ) -> Traffic:
        """Read or write a region of one block of memory.

        `runs` lists (count, stride in bytes) from the outermost axis in, and ends with (bytes, 1).
        """
        region = (block, offset, *runs)
        if (stamp := self._whole.get(region)) and (stamp & 1 or not write):
            self._lines_of_stamp.move_to_end(stamp)
            return _NO_TRAFFIC
        if block not in self._stamps:
            self._stamps[block] = np.zeros(-(-block_bytes // self._line_bytes), np.int32)
        stamps, index = self._select(self._stamps[block], offset, runs)
        old = stamps[index]
        size, found = old.size, self._release(old)
        clean = self._newest = self._newest + 2
        dirty = size if write else sum(count for stamp, count in found if stamp & 1)
        if 0 < dirty < size:
            stamps[index] = clean + np.isin(old, [stamp for stamp, _ in found if stamp & 1])
            self._lines_of_stamp.update({clean: size - dirty, clean + 1: dirty})
        else:
            stamps[index] = stamp = clean + (dirty > 0)
            self._lines_of_stamp[stamp], self._whole[region], self._region_of_stamp[stamp] = size, stamp, region
        self._resident_lines += size
        fetched = 0 if write else size - sum(count for _, count in found)
        return Traffic(fetched * self._line_bytes, self._evict() * self._line_bytes)

    def invalidate(self, block: Hashable, offset: int, nbytes: int) -> None:
        """Drop a range that has been overwritten in HBM."""
        if block in self._stamps and nbytes:
            stamps, index = self._select(self._stamps[block], offset, [(nbytes, 1)])
            self._release(stamps[index])
            stamps[index] = 0

    def forget(self, block: Hashable) -> None:
        """Drop a block that has been freed. Its dirty lines are never written back."""
        if block in self._stamps:
            self._release(self._stamps.pop(block))

    def _select(
        self, stamps: Lines, offset: int, runs: list[tuple[int, int]]
    ) -> tuple[Lines, slice | NDArray[np.int64]]:
        """An array and an index into it that pick each line of the region once."""
        line = self._line_bytes
        *outer, (burst, _) = runs
        first = offset // line
        width = (offset + burst - 1) // line - first + 1
        if not outer:
            return stamps, slice(first, first + width)
        if len(outer) == 1:
            rows, stride = outer[0]
            if stride - burst < line:
                return stamps, slice(first, (offset + (rows - 1) * stride + burst - 1) // line + 1)
            if stride % line == 0:
                strides = (stride // line * stamps.itemsize, stamps.itemsize)
                return np.ndarray((rows, width), np.int32, stamps, first * stamps.itemsize, strides), slice(None)
        starts = np.array([offset])
        for count, stride in outer:
            starts = (starts[:, None] + np.arange(count) * stride).ravel()
        lines = starts[:, None] // line + np.arange(burst // line + 2)
        return stamps, np.unique(lines[lines <= (starts[:, None] + burst - 1) // line])

    def _release(self, old: Lines) -> list[tuple[int, int]]:
        """Take these lines out of the cache. Returns the stamps of those that were in it, and how many had each."""
        if not (newest := int(old.max())):
            return []
        if int(old.min()) == newest:
            found = [(newest, old.size)]
        else:
            stamps, counts = np.unique(old, return_counts=True)
            found = list(zip(stamps.tolist(), counts.tolist(), strict=True))
        # The oldest access may be evicted in part; what remains of it is taken to be these lines.
        return [(stamp, self._take(stamp, count)) for stamp, count in found if stamp in self._lines_of_stamp]

    def _take(self, stamp: int, most: int) -> int:
        count = min(most, self._lines_of_stamp[stamp])
        self._resident_lines -= count
        self._lines_of_stamp[stamp] -= count
        if not self._lines_of_stamp[stamp]:
            del self._lines_of_stamp[stamp]
        if (region := self._region_of_stamp.pop(stamp, None)) is not None and self._whole.get(region) == stamp:
            del self._whole[region]
        return count

    def _evict(self) -> int:
        written_back = 0
        while (excess := self._resident_lines - self._capacity_lines) > 0:
            oldest = next(iter(self._lines_of_stamp))
            written_back += self._take(oldest, excess) * (oldest & 1)
        return written_back
