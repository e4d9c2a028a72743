"""Ascend chips as data, and the SimPy resources built from them.

The names in ``__all__`` are public. The submodules are internal.
"""

from hwmodels.chip import Chip, Figure
from hwmodels.chipfile import chip_names, load_chip
from hwmodels.errors import InputError

__all__ = ["Chip", "Figure", "InputError", "chip_names", "load_chip"]
