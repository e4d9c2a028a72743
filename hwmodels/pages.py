"""This computer's memory behind the simulated one. Taking it page by page can cost more than the simulation does."""

import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

# Linux's values, which the mmap module names only in later versions of Python.
_MAP_NORESERVE, _MADV_POPULATE_WRITE = 0x4000, 23


def zero_pages(nbytes: int) -> NDArray[np.uint8]:
    """Zeros that take memory page by page, as they are touched."""
    if sys.platform != "linux":
        return np.zeros(nbytes, np.uint8)
    # Plain allocation would refuse a block larger than this computer's memory, touched or not.
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.ndarray(nbytes, np.uint8, mmap.mmap(-1, nbytes, flags=flags))


def take_at_once(pages: NDArray[np.uint8], start: int, nbytes: int) -> None:
    """Of `zero_pages`, a part that is about to be written."""
    if isinstance(base := pages.base, mmap.mmap):
        with suppress(OSError):  # An older kernel lacks it.
            base.madvise(_MADV_POPULATE_WRITE, start, nbytes)
