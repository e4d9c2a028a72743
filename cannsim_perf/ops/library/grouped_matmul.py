"""`grouped_matmul`: consecutive runs of rows, each times a matrix of its own, as the experts of an MoE layer."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from cannsim_perf.dtypes import INT32, INT64, Array
from cannsim_perf.lang.graph import Window
from cannsim_perf.lang.reference import Expected
from cannsim_perf.ops import cube_tiling
from cannsim_perf.ops.operator import ArgumentError, need_dtype, need_rank, need_shape, refuse, register
from cannsim_perf.ops.plan import Plan
from cannsim_perf.ops.product import Product
from cannsim_perf.ops.windows import narrowed


@register
class GroupedMatmul(Product):
    """`group_list` holds where each group ends, or with `group_list_type: 1` its rows. Later rows are not written."""

    name = "grouped_matmul"
    inputs = ("x", "weight", "group_list")
    control = 2

    group_list_type: Literal[0, 1] = 0

    def check(self, *tensors: Window) -> None:
        x, weight, group_list, *rest, out = tensors
        extras = dict(zip(self.extra_names(x.dtype, out.dtype), rest, strict=False))
        need_rank(x, 2, 2)
        need_rank(weight, 3, 3)
        self.check_types(x, weight, extras, out)
        (m, k), groups, n = x.shape, weight.shape[0], weight.shape[2 - self.b_trans]
        if not k:
            raise refuse(x, f"has the shape {list(x.shape)}", "at least one column")
        need_shape(weight, (groups, n, k) if self.b_trans else (groups, k, n))
        need_dtype(group_list, INT64, INT32)
        need_shape(group_list, (groups,))
        need_shape(out, (m, n))
        for name, each in extras.items():
            need_shape(each, (m,) if name == "row_scale" else (groups, n))

    def _bounds(self, group_list: Array, rows: int) -> list[tuple[int, int]]:
        given = group_list.tolist()
        ends = [0, *(itertools.accumulate(given) if self.group_list_type else given)]
        if ends != sorted(ends) or ends[-1] > rows:
            needs = "counts of zero or more that add up to" if self.group_list_type else "ends that never fall, up to"
            raise ArgumentError(f"grouped_matmul's group_list is {given[:16]}, needs {needs} at most {rows} rows")
        return list(itertools.pairwise(ends))

    def schedule(self, plan: Plan, *tensors: Window) -> None:
        x, weight, _, *rest, out = tensors
        assert plan.control is not None
        extras = dict(zip(self.extra_names(x.dtype, out.dtype), rest, strict=False))
        groups = [
            (at, start, end - start)
            for at, (start, end) in enumerate(self._bounds(plan.control, x.shape[0]))
            if end > start
        ]
        if not groups:
            return
        # One tiling serves all groups: that of the group in which the mean row lies. A small group is one tile.
        total = sum(rows for _, _, rows in groups)
        typical = -(-sum(rows * rows for _, _, rows in groups) // total)
        weight = weight.with_axes((0, 2, 1)) if self.b_trans else weight
        problem = self.problem(plan.chip, -(-total // typical), narrowed(x, 0, 0, typical), weight, list(extras))
        choice = cube_tiling.choose(plan, problem, self.tile_m, self.tile_n, parts=1)
        if choice.m == typical and not self.tile_m:
            choice = choice._replace(m=cube_tiling.tallest(plan.chip, choice.n, max(typical, 128)))
        loops = []
        for at, start, rows in groups:
            b = narrowed(weight, 0, at, 1).with_axes((1, 2))
            own = {
                name: narrowed(each, 0, start, rows).with_axes((0, None))
                if name == "row_scale"
                else narrowed(each, 0, at, 1)
                for name, each in extras.items()
            }
            part = narrowed(out, 0, start, rows).with_axes((None, 0, 1))
            loops.append(self.loop(plan.chip, narrowed(x, 0, start, rows), b, own, part, choice))
        plan.run(*loops)

    def reference(self, inputs: Sequence[Array], tensors: Sequence[Window]) -> Sequence[Expected]:
        x, weight, group_list, *rest = inputs
        out = tensors[-1]
        extras = dict(zip(self.extra_names(tensors[0].dtype, out.dtype), rest, strict=False))
        ends = np.cumsum(group_list) if self.group_list_type else group_list
        valid = len(ends) and (np.diff(ends, prepend=0) >= 0).all() and ends[-1] <= len(x)
        values = np.zeros((ends[-1] if valid else 0, out.shape[1]))
        slack = np.zeros(values.shape)
        for at, rows in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends])) if valid else ()):
            own = {name: each[rows, None] if name == "row_scale" else each[at] for name, each in extras.items()}
            values[rows], allowed = self.expected(x[rows], weight[at].T if self.b_trans else weight[at], own, out.dtype)
            slack[rows] = 0 if allowed is None else allowed
        return [Expected(values, slack)]
