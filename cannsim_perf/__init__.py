"""A discrete-event simulator of Huawei Ascend NPUs that computes real data.

The names in ``__all__`` are public. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cannsim_perf.errors import Deadlock, Fault, InputError
    from cannsim_perf.result import Comparison, Result
    from cannsim_perf.study.runs import compare, run

__all__ = ["Comparison", "Deadlock", "Fault", "InputError", "Result", "compare", "run"]

# Imported on first use, so that `cannsim-perf --help` does not wait for NumPy.
_HOMES = {
    "errors": ("Deadlock", "Fault", "InputError"),
    "result": ("Comparison", "Result"),
    "study.runs": ("compare", "run"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
