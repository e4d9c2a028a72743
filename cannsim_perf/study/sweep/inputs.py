"""Finds out which of the user's files a point reads, and tells whether they are still the same.

A kernel may import or open anything, so they are not guessed from the scenario: Python reports what it opens and lists.
"""

import hashlib
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from stat import S_ISDIR
from typing import Any

import numpy as np

Digests = dict[str, str | None]  # By absolute path. None where there is nothing.
FOLDER = "folder "  # How the digest of a folder's list of names begins.

_PACKAGES = [Path(__file__).parents[3] / name for name in ("cannsim_perf", "hwmodels")]
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")), site.getusersitepackages())
_NOT_INPUTS = tuple(os.path.join(str(each), "") for each in (*_LIBRARIES, *_PACKAGES, "/proc", "/sys", "/dev"))
_SHIPPED = os.path.join(_PACKAGES[0], "scenario", "shipped", "")
_read: ContextVar[Digests | None] = ContextVar("read", default=None)
_digests: dict[tuple[Any, ...], str] = {}


def digest(path: str) -> str | None:
    token = _read.set(None)
    try:
        if os.path.isdir(path):
            names = sorted(each for each in os.listdir(path) if each != "__pycache__")
            return FOLDER + hashlib.sha256(repr(names).encode()).hexdigest()
        if not os.path.isfile(path):
            return None
        status = os.stat(path)
        key = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        # A small file is read every time, since two changes may fall within one tick of the file system's clock.
        if key not in _digests or status.st_size < 1 << 20:
            with open(path, "rb") as file:
                _digests[key] = hashlib.file_digest(file, "sha256").hexdigest()
        return _digests[key]
    except OSError:
        return None
    finally:
        _read.reset(token)


def unchanged(inputs: Mapping[str, str | None]) -> bool:
    return all(digest(path) == known for path, known in inputs.items())


@cache
def simulator_digest() -> str:
    """Of our own code and chips: another version may give other times."""
    whole = hashlib.sha256()
    for package in _PACKAGES:
        for name in sorted(each.relative_to(package).as_posix() for each in package.rglob("*")):
            if name.endswith((".py", ".yaml")) and not name.startswith("scenario/shipped/"):
                whole.update((package / name).read_bytes().replace(b"\r\n", b"\n"))
    return whole.hexdigest()


def versions() -> list[str]:
    return [simulator_digest(), np.__version__]


@contextmanager
def watched() -> Iterator[Digests]:
    """Each digest is taken before the file is read, so a change while the point runs counts as one."""
    _install_hook()
    read: Digests = {}
    token, stat = _read.set(read), os.stat

    def noted_stat(path: Any, *others: Any, **named: Any) -> Any:
        """All that asks whether a file exists comes here, and Python does not report it."""
        if _read.get() is read and not isinstance(path, int) and _is_users_call() and not _is_folder(path, stat):
            _note(read, os.fsdecode(path))
        return stat(path, *others, **named)

    os.stat = noted_stat
    try:
        yield read
    finally:
        os.stat = stat
        _read.reset(token)
        # A module that was imported earlier is not opened again.
        for name, module in list(sys.modules.items()):
            if not name.endswith("main__") and isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str):
                _note(read, path)


@cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or (read := _read.get()) is None:
            return
        if event != "open":
            if not isinstance(arguments[0], int) and _is_users_call():
                _note(read, os.fsdecode(arguments[0] or "."))
        else:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                _note(read, os.fsdecode(path))

    sys.addaudithook(hook)


def _is_folder(path: Any, stat: Callable[[Any], os.stat_result]) -> bool:
    with suppress(OSError, ValueError):
        return S_ISDIR(stat(path).st_mode)
    return False


def _is_users_call() -> bool:
    """Directly, or through a library. An import lists every folder on its path, and is known by its file."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        name = frame.f_code.co_filename
        if name.startswith(("<frozen importlib", *map(str, _PACKAGES))):
            return name.startswith(_SHIPPED)
        if not name.startswith(("<frozen", *_NOT_INPUTS)):
            return True
    return False


def _note(read: Digests, path: str) -> None:
    if path.endswith(".pyc"):
        with suppress(ValueError):
            path = source_from_cache(path)
    path = os.path.abspath(path)
    if path not in read and (path.startswith(_SHIPPED) or not path.startswith(_NOT_INPUTS)):
        read[path] = digest(path)
