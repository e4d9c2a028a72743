"""The vector instructions: what each computes, and which chip figure prices it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class VectorOp(NamedTuple):
    compute: Callable[..., Any]
    rate: str  # Names `vector.RATE_cycles`. A binary operation with a scalar runs at the unary rate.


VECTOR_OPS = {
    "add": VectorOp(np.add, "binary"),
    "sub": VectorOp(np.subtract, "binary"),
    "mul": VectorOp(np.multiply, "binary"),
    "div": VectorOp(np.divide, "div"),
    "neg": VectorOp(np.negative, "unary"),
    "dup": VectorOp(np.asarray, "unary"),
}
