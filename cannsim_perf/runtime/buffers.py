"""A typed, dense array in a block of memory."""

import math
from dataclasses import dataclass

import numpy as np

from cannsim_perf.device.memory import Block
from cannsim_perf.dtypes import Array, DType, Shape


@dataclass(frozen=True)
class Region:
    block: Block
    offset: int
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def bytes(self) -> Array:
        """Its memory itself, not a copy. Looking takes no simulated time."""
        end = self.offset + self.nbytes
        return self.block.backed(self.offset, end)[self.offset : end]

    def array(self) -> Array:
        return np.ndarray(self.shape, self.dtype.numpy, self.bytes())
