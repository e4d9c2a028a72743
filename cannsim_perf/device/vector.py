"""The vector instructions: what each computes, and which chip figures price it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cannsim_perf.dtypes import BOOL, Array, DType


class VectorOp(NamedTuple):
    """`steps` counts the hardware operations in it by rate, each of which names `vector.RATE_cycles`.

    A lone binary operation with a scalar runs at the unary rate.
    """

    compute: Callable[..., Any]
    steps: Mapping[str, int]
    floats_only: bool = False
    reduces: bool = False  # Over the axes on which its output has one element.
    sorts: bool = False


def _cast(values: Array, dtype: DType, truncate: bool = False) -> Array:
    """From floating point to an integer, round to the nearest even or truncate, and saturate."""
    if dtype.is_float or dtype is BOOL or values.dtype.kind != "f":
        return values
    limits = np.iinfo(dtype.numpy)
    whole = np.nan_to_num((np.trunc if truncate else np.rint)(values.astype(np.float64)))
    # The largest 64-bit integers are no floats, so they are put in afterwards.
    result: Array = np.clip(whole, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype.numpy)
    result[whole >= limits.max] = limits.max
    return result


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun 7.1.26, good to 1.5e-7: the hardware has no erf, and libraries use such a polynomial."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    result: Array = np.copysign(1 - series * np.exp(-x * x), x)
    return result


def _tree_sum(values: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    """The hardware folds in halves. NumPy does so only along a packed last axis, and is otherwise less exact."""
    for each in axis:
        values = np.ascontiguousarray(values.swapaxes(each, -1)).sum(-1, keepdims=keepdims).swapaxes(each, -1)
    return values


def _top_indices(values: Array, k: int, largest: bool) -> Array:
    """Of equal values, the first comes first. NaN is the largest."""
    if not largest:
        return np.argsort(values, kind="stable")[..., :k]
    indices: Array = values.shape[-1] - 1 - np.argsort(values[..., ::-1], kind="stable")[..., : -k - 1 : -1]
    return indices


def _causal_mask(scores: Array, diagonal: int) -> Array:
    return np.where(np.tri(scores.shape[-2], scores.shape[-1], diagonal, dtype=bool), scores, -np.inf)


def _gather(values: Array, indices: Array) -> Array:
    return np.take_along_axis(values, indices.clip(0, values.shape[-1] - 1), -1)


_BINARY, _UNARY, _EXP = {"binary": 1}, {"unary": 1}, {"exp": 1}

VECTOR_OPS = {
    "add": VectorOp(np.add, _BINARY),
    "sub": VectorOp(np.subtract, _BINARY),
    "mul": VectorOp(np.multiply, _BINARY),
    "div": VectorOp(np.divide, {"div": 1}, floats_only=True),
    "maximum": VectorOp(np.maximum, _BINARY),
    "minimum": VectorOp(np.minimum, _BINARY),
    "neg": VectorOp(np.negative, _UNARY),
    "abs": VectorOp(np.abs, _UNARY),
    "relu": VectorOp(lambda x: np.maximum(x, 0), _UNARY),
    "dup": VectorOp(np.asarray, _UNARY),
    "transpose": VectorOp(np.asarray, {"unary": 2}),  # Its operand is the transposed view.
    "cast": VectorOp(_cast, _UNARY),
    "exp": VectorOp(np.exp, _EXP, floats_only=True),
    "log": VectorOp(np.log, _EXP, floats_only=True),
    "sqrt": VectorOp(np.sqrt, _EXP, floats_only=True),
    "erf": VectorOp(_erf, {"unary": 8, "binary": 7, "exp": 1, "div": 1}, floats_only=True),
    "floor_div": VectorOp(np.floor_divide, {"div": 1, "unary": 2}),
    "causal_mask": VectorOp(_causal_mask, _BINARY, floats_only=True),
    "top_indices": VectorOp(_top_indices, _UNARY, sorts=True),
    "gather": VectorOp(_gather, {"reduce": 1}),
    "reduce_sum": VectorOp(_tree_sum, _BINARY, reduces=True),
    "reduce_max": VectorOp(np.max, _BINARY, reduces=True),
    "reduce_min": VectorOp(np.min, _BINARY, reduces=True),
}
