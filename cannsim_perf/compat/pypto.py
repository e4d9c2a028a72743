"""The `pypto` module that kernels import."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cannsim_perf import dtypes
from cannsim_perf.compat.standins import stand_in
from cannsim_perf.errors import InputError, caller_site
from cannsim_perf.lang import cube
from cannsim_perf.lang.jit import jit
from cannsim_perf.lang.tensor import Dim, Tensor, elementwise


def _operator(name: str, arity: int) -> Callable[..., Tensor]:
    def operator(*operands: Any, **options: Any) -> Tensor:
        for option in options:
            raise InputError(f"{caller_site()}: the keyword {option} of pypto.{name} is not supported")
        if len(operands) != arity:
            raise InputError(f"{caller_site()}: pypto.{name} found {len(operands)} operands, needs {arity}")
        return elementwise(name, *operands)

    return operator


def modules() -> dict[str, ModuleType]:
    frontend = stand_in("pypto.frontend", {"jit": jit})
    members = {
        "frontend": frontend,
        "jit": jit,
        "Tensor": Tensor,
        "tensor": Tensor,
        "STATIC": Dim.STATIC,
        "DYNAMIC": Dim.DYNAMIC,
        "DYN": Dim.DYNAMIC,
        "DataType": dtypes.DType,
        "matmul": cube.matmul,
        "set_cube_tile_shapes": cube.set_cube_tile_shapes,
        "set_vec_tile_shapes": cube.set_vec_tile_shapes,
        **{name: _operator(name, 2) for name in ("add", "sub", "mul", "div")},
        "neg": _operator("neg", 1),
        **{f"DT_{dtype.name.upper()}": dtype for dtype in dtypes.ALL},
    }
    return {"pypto": stand_in("pypto", members), "pypto.frontend": frontend}
