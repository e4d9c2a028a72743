"""Quantities such as `64KiB`, `1.6 TB/s` and `2us`, converted to the unit that a figure is kept in."""

import math
import re
from fractions import Fraction

_BYTES = {"B": 1, "kB": 10**3, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BYTES |= {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_DIMENSIONS = (
    _BYTES,
    {f"{name}/s": size for name, size in _BYTES.items()},
    {"ps": 1, "ns": 10**3, "us": 10**6, "\u00b5s": 10**6, "\u03bcs": 10**6, "ms": 10**9, "s": 10**12},
    {"share": 100, "%": 1},
    {"Hz": 1, "kHz": 10**3, "MHz": 10**6, "GHz": 10**9},
)
_QUANTITY = re.compile(r"\s*([-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*(\S*)\s*")


def convert(value: object, unit: str) -> float:
    """`value` in `unit`, which a bare number is taken to have. Raises ValueError with the reason."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not math.isfinite(value):
            raise ValueError(f"found {value}, needs a finite number of {unit}")
        return value
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if not match or match[2].startswith(","):
        raise ValueError(f"found {value!r}, needs a number of {unit}" + ", without a comma" * bool(match))
    number, given = Fraction(match[1].replace("_", "")), match[2] or unit
    if given != unit:
        scales = next((scales for scales in _DIMENSIONS if unit in scales), {unit: 1})
        if given not in scales:
            raise ValueError(f"found the unit '{given}', needs one of {', '.join(scales)}")
        number *= Fraction(scales[given], scales[unit])
    if abs(number) > 10**30:
        raise ValueError(f"found {value!r}, needs a finite number of {unit}")
    return int(number) if number.denominator == 1 else float(number)
