"""Blocks of device and host memory."""

import mmap
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cannsim_perf.errors import Fault
from hwmodels.cores import POISON_BYTE

_CHUNK_BYTES = 1 << 20
_MAP_NORESERVE = 0x4000  # Linux's value; the mmap module names it only from Python 3.13.


class Block:
    """One allocation. This computer's memory backs it only where it is touched, and poisons it first.

    `place` is `device`, `pinned` or `host`. Host memory of the user's own is given as `array`.
    """

    def __init__(
        self, nbytes: int, place: str, name: str, device: int = 0, array: NDArray[np.uint8] | None = None
    ) -> None:
        self.nbytes = nbytes
        self.place = place
        self.name = name
        self.device = device
        # Without data, a block that a skipped task has written is stale. One that is only initialised is
        # filled by `fill_later`, should something that steers control look at it.
        self.stale = False
        self.fill_later: Callable[[], None] | None = None
        self.writes = 0  # Counts the simulated ones to host memory, to tell them from the program's own.
        self._array = array
        self._untouched: set[int] = set()

    def backed(self, start: int, end: int) -> NDArray[np.uint8]:
        """The whole block as bytes, of which the caller may use `start` to `end`."""
        if start < 0 or end > self.nbytes:
            raise Fault(f"bytes {start} to {end} lie outside {self.name}, which has {self.nbytes}")
        if self.fill_later is not None:
            fill, self.fill_later = self.fill_later, None
            fill()
        if self._array is None:
            self._array = _reserve(self.nbytes)
            self._untouched = set(range(-(-self.nbytes // _CHUNK_BYTES)))
        if self._untouched:
            for chunk in self._untouched.intersection(range(start // _CHUNK_BYTES, -(-end // _CHUNK_BYTES))):
                self._array[chunk * _CHUNK_BYTES : (chunk + 1) * _CHUNK_BYTES] = POISON_BYTE
                self._untouched.remove(chunk)
        return self._array

    def discard(self) -> None:
        """Give the backing up. Whoever still uses the block finds poison."""
        self._array = None


def _reserve(nbytes: int) -> NDArray[np.uint8]:
    if nbytes >= 1 << 30 and sys.platform == "linux":
        # Plain allocation would refuse a block larger than this computer's memory, touched or not.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        return np.frombuffer(mmap.mmap(-1, nbytes, flags=flags), np.uint8)
    return np.empty(nbytes, np.uint8)
