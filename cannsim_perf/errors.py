"""What can go wrong. The command line exits with 2 on an InputError and with 1 on a Fault."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from hwmodels.errors import InputError, suggest

__all__ = [
    "Deadlock",
    "Fault",
    "InputError",
    "RefusedCall",
    "at_site",
    "call_path",
    "caller_error",
    "caller_site",
    "is_users_file",
    "suggest",
]


class Fault(Exception):
    """The simulated program is wrong."""


class RefusedCall(Fault):
    """A call that a real library refuses, with that library's `code`."""

    def __init__(self, code: int, explanation: str) -> None:
        super().__init__(int(code), explanation)
        self.code = int(code)
        self.explanation = explanation

    def __str__(self) -> str:
        return f"{self.explanation} (code {self.code})"


class Deadlock(Fault):
    """Nothing can happen any more, though work remains. The message lists who waits for what."""


_site: ContextVar[str] = ContextVar("site", default="")


@contextmanager
def at_site(site: str) -> Iterator[None]:
    """For a call that is made again later, on behalf of the user's line."""
    token = _site.set(site)
    try:
        yield
    finally:
        _site.reset(token)


def caller_site() -> str:
    """`file:line` of the nearest caller outside this package, for messages about the user's code."""
    if site := _site.get():
        return site
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PASSED_OVER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def caller_error(message: str) -> InputError:
    """An error that points at the user's line."""
    return InputError(f"{caller_site()}: {message}")


def is_users_file(name: str) -> bool:
    return not name.startswith(_NOT_THE_USERS)


def call_path() -> str:
    """The nearest line outside this package and Python's library, and its caller if that is in another file.

    Host programs often reach the runtime through a wrapper, whose own line says little.
    """
    sites: dict[str, int] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(sites) < 2:
        name = frame.f_code.co_filename
        if name.startswith("<frozen runpy"):
            break
        if is_users_file(name):
            sites.setdefault(name, frame.f_lineno)
        frame = frame.f_back
    return " from ".join(f"{name}:{line}" for name, line in sites.items()) or caller_site()


_PACKAGE = os.path.dirname(__file__)
# The shipped scenarios' kernels lie inside the package, but are a user's code.
_OURS = tuple(
    os.path.join(_PACKAGE, name, "")
    for name in ("ascendc", "compat", "frontend", "lang", "runtime", "device", "study", "cli")
)
_OURS += tuple(os.path.join(_PACKAGE, name) for name in ("machine.py", "atb.py", "errors.py"))
_PASSED_OVER = (*_OURS, contextlib.__file__, "<frozen importlib")
_NOT_THE_USERS = (*_OURS, "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")))
