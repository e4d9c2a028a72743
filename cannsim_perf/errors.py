"""What can go wrong. The command line exits with 2 on an InputError and with 1 on a Fault."""

import sys

from hwmodels.errors import InputError, suggest

__all__ = ["Deadlock", "Fault", "InputError", "caller_site", "suggest"]


class Fault(Exception):
    """The simulated program is wrong."""


class Deadlock(Fault):
    """Nothing can happen any more, though work remains. The message lists who waits for what."""


def caller_site() -> str:
    """`file:line` of the nearest caller outside this package, for messages about the user's code."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__package__") in _OURS:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


_OURS = {"cannsim_perf", "cannsim_perf.lang", "cannsim_perf.runtime", "cannsim_perf.compat"}
