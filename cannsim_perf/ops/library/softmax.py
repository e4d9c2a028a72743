"""`softmax` on any axis."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from cannsim_perf.dtypes import FP32, Array
from cannsim_perf.lang import functions as f
from cannsim_perf.lang.graph import Window
from cannsim_perf.lang.reference import Expected
from cannsim_perf.lang.tensor import Tensor
from cannsim_perf.ops import vector_loops
from cannsim_perf.ops.operator import FLOATS, Operator, axis_of, need_dtype, need_shape, register
from cannsim_perf.ops.plan import Plan
from cannsim_perf.ops.windows import around

_LOWEST = -3e38  # Keeps a chunk that is all minus infinity from giving NaN.


@register
class Softmax(Operator):
    name = "softmax"
    in_place = True

    dim: int = -1
    tile: PositiveInt | None = None

    def check(self, *tensors: Window) -> None:
        axis_of(tensors[0], self.dim)
        for each in tensors:
            need_dtype(each, *FLOATS)
            need_shape(each, tensors[0].shape)

    def schedule(self, plan: Plan, *tensors: Window) -> None:
        axis = axis_of(tensors[0], self.dim)
        vector_loops.along_axis(plan, self._tile, (), [around(each, axis) for each in tensors], self.tile)

    def _tile(self, chunks: list[slice], x: Tensor, out: Tensor) -> None:
        """An axis too long for UB is read twice: for its maximum and sum, online, and for the result."""
        values = f.cast(f.load(x[:, chunks[0]]), FP32)
        peak = f.reduce("max", values, 1)
        peak = f.maximum(peak, _LOWEST) if chunks[1:] else peak
        weights = f.exp(values - peak)
        total = f.reduce("sum", weights, 1)
        for chunk in chunks[1:]:
            values = f.cast(f.load(x[:, chunk]), FP32)
            before, peak = peak, f.maximum(peak, f.reduce("max", values, 1))
            total = total * f.exp(before - peak) + f.reduce("sum", f.exp(values - peak), 1)
        for chunk in chunks:
            if chunks[1:]:
                weights = f.exp(f.cast(f.load(x[:, chunk]), FP32) - peak)
            out[:, chunk] = f.cast(weights / total, out.dtype)

    def reference(self, inputs: Sequence[Array], tensors: Sequence[Window]) -> Sequence[Expected]:
        x = np.atleast_1d(inputs[0]).astype(np.float64)
        x -= x.max(self.dim, keepdims=True)
        values = np.exp(x)
        values /= values.sum(self.dim, keepdims=True)
        return [Expected(values, FP32.eps * values * (8 + math.sqrt(x.shape[self.dim]) + np.minimum(-x, 200)))]
