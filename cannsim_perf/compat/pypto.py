"""The `pypto` module that kernels import."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from cannsim_perf import dtypes
from cannsim_perf.errors import InputError, caller_site, suggest
from cannsim_perf.lang import cube
from cannsim_perf.lang.jit import jit
from cannsim_perf.lang.tensor import Dim, Tensor, elementwise


class UnsupportedName(InputError, AttributeError):
    """Also an AttributeError, so that a program can still probe with hasattr."""


def stand_in(name: str, members: dict[str, Any]) -> ModuleType:
    def refuse(member: str) -> Any:
        hint = suggest(member, members)
        hint = hint if hint.endswith("?") else "the manual lists what is"
        raise UnsupportedName(f"{caller_site()}: {name}.{member} is not supported; {hint}")

    module = ModuleType(name)
    vars(module).update(members, __getattr__=refuse, __all__=list(members), __path__=[])
    return module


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
        **{name: partial(elementwise, name) for name in ("add", "sub", "mul", "div", "neg")},
        **{f"DT_{dtype.name.upper()}": dtype for dtype in dtypes.ALL},
    }
    return {"pypto": stand_in("pypto", members), "pypto.frontend": frontend}


@contextmanager
def installed() -> Iterator[None]:
    """Make `import pypto` give the stand-in, and put back whatever it gave before."""
    ours = modules()
    before = {name: sys.modules[name] for name in ours if name in sys.modules}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            sys.modules.pop(name, None)
        sys.modules.update(before)
