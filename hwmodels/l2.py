"""Which lines of global memory are in L2.

The policy is least recently used and write-back. A write takes lines without
fetching them; dirty lines reach HBM when they are evicted.
Recency is kept per access, not per line, so an access of any size takes a few array operations,
and one that repeats an earlier access takes none.

Sets are not modelled. They fill unevenly, so overflow is gradual: a read's chance to miss rises with what has been used
since the line's last access, from nothing at the safe share of the capacity to certainty as far beyond the capacity.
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
_SOON = 0.25  # Of the safe share.


class L2Cache:
    def __init__(self, capacity_bytes: int, line_bytes: int, safe_share: float = 1) -> None:
        self._capacity_lines = capacity_bytes // line_bytes
        self._line_bytes = line_bytes
        # Each line holds the stamp of its last access: even if clean, odd if dirty, 0 if never cached.
        self._stamps: dict[Hashable, Lines] = {}
        self._lines_of_stamp: OrderedDict[int, int] = OrderedDict()  # Those still in the cache, oldest first.
        self._whole: dict[Hashable, int] = {}  # Regions whose lines are exactly those of one stamp.
        self._region_of_stamp: dict[int, Hashable] = {}
        self._newest = 0
        self._resident_lines = 0
        self._safe_lines = safe_share * self._capacity_lines
        self._ramp_lines = 2 * (self._capacity_lines - self._safe_lines)
        self._used_lines = 0  # Ever, but for those that are used again soon. A difference estimates a line's age.
        self._used_at_stamp: dict[int, int] = {}
        self._prune_at = 1024

    def access(
        self, block: Hashable, block_bytes: int, offset: int, runs: list[tuple[int, int]], write: bool
    ) -> Traffic:
        """Read or write a region of one block of memory.

        `runs` lists (count, stride in bytes) from the outermost axis in, and ends with (bytes, 1).
        """
        region = (block, offset, *runs)
        if (stamp := self._whole.get(region)) and (stamp & 1 or not write):
            self._lines_of_stamp.move_to_end(stamp)
            age, count = self._used_lines - self._used_at_stamp[stamp], self._lines_of_stamp[stamp]
            if age < self._safe_lines * _SOON and age + count <= self._safe_lines:
                return _NO_TRAFFIC
            missed = self._missed(stamp, count, count, self._resident_lines)
            self._used_at_stamp[stamp] = self._used_lines
            return Traffic(0 if write else missed * self._line_bytes, 0)
        if block not in self._stamps:
            self._stamps[block] = np.zeros(-(-block_bytes // self._line_bytes), np.int32)
        stamps, index = self._select(self._stamps[block], offset, runs)
        old = stamps[index]
        resident, size, found = self._resident_lines, old.size, self._release(old)
        missed = new = size - sum([count for _, count, _ in found])
        for stamp, count, cached in found:
            missed += self._missed(stamp, count, cached, resident)
        self._used_lines += new
        clean = self._newest = self._newest + 2
        found = [each for each in found if each[2] and each[0] & 1]
        dirty = size if write else sum([cached for _, _, cached in found])
        if 0 < dirty < size:
            stamps[index] = clean + np.isin(old, [stamp for stamp, _, _ in found])
            self._used_at_stamp[clean] = self._used_at_stamp[clean + 1] = self._used_lines
            self._lines_of_stamp.update({clean: size - dirty, clean + 1: dirty})
        else:
            stamps[index] = stamp = clean + (dirty > 0)
            self._lines_of_stamp[stamp], self._whole[region], self._region_of_stamp[stamp] = size, stamp, region
            self._used_at_stamp[stamp] = self._used_lines
        self._resident_lines += size
        if len(self._used_at_stamp) > self._prune_at:
            self._prune()
        return Traffic(0 if write else missed * self._line_bytes, self._evict() * self._line_bytes)

    def _missed(self, stamp: int, count: int, cached: int, resident_lines: int) -> int:
        """So many lines of a stamp are used again, of which a plain LRU would have `cached`. How many miss?"""
        age = self._used_lines - self._used_at_stamp.get(stamp, -(1 << 60))
        if age >= self._safe_lines * _SOON:
            self._used_lines += count
        if not self._ramp_lines:
            return count - cached
        kept = (min(age + count, resident_lines) - self._safe_lines) / self._ramp_lines
        evicted = (max(age + count, self._capacity_lines) - self._safe_lines) / self._ramp_lines
        return round(cached * max(0, kept) + (count - cached) * min(1, evicted))

    def _prune(self) -> None:
        oldest = self._used_lines - 2 * self._capacity_lines
        self._used_at_stamp = {
            stamp: used for stamp, used in self._used_at_stamp.items() if used > oldest or stamp in self._lines_of_stamp
        }
        self._prune_at = 2 * len(self._used_at_stamp) + 1024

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

    def _release(self, old: Lines) -> list[tuple[int, int, int]]:
        """Take these lines out of the cache. Returns each stamp among them, its count, and how many were in it."""
        raw = old.tobytes()  # Comparing bytes is quicker than NumPy's reductions on so few lines.
        if raw == raw[: old.itemsize] * old.size:
            found = [(int(old.flat[0]), old.size)]
        else:
            stamps, counts = np.unique(old, return_counts=True)
            found = list(zip(stamps.tolist(), counts.tolist(), strict=True))
        # The oldest access may be evicted in part; what remains of it is taken to be these lines.
        return [(s, count, self._take(s, count) if s in self._lines_of_stamp else 0) for s, count in found if s]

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
