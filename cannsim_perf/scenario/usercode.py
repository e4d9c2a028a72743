"""Loads the Python files that a scenario names. Loading one runs it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from cannsim_perf.compat import pypto
from cannsim_perf.errors import suggest
from cannsim_perf.scenario.model import Place


class UserCode:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules: dict[Path, ModuleType] = {}

    def function(self, given: str, at: Place) -> Any:
        """What `file.py:function` names."""
        file, _, name = (part.strip() for part in given.rpartition(":"))
        if not file or not name.isidentifier():
            raise at.error(f"found '{given}', needs file.py:function")
        path = self._folder / file
        if path not in self._modules:
            self._modules[path] = self._load(path, at)
        members = vars(self._modules[path])
        if not callable(members.get(name)):
            known = [key for key, value in members.items() if callable(value) and not key.startswith("_")]
            raise at.error(f"{path} has no function '{name}'; {suggest(name, known)}")
        return members[name]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around any call into the user's code. What it prints must not end up in `--json` output."""
        with pypto.installed(), redirect_stdout(sys.stderr):
            yield

    def _load(self, path: Path, at: Place) -> ModuleType:
        try:
            source = path.read_bytes()
        except (OSError, ValueError) as error:
            raise at.error(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
        module = ModuleType(f"_cannsim_kernel_{path.stem}")
        module.__file__ = str(path)
        folder = os.path.abspath(path.parent)
        known = set(sys.modules)
        sys.modules[module.__name__] = module
        sys.path.insert(0, folder)
        try:
            with self.running():
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        finally:
            sys.path.remove(folder)
            # Forget its neighbours too: another scenario may have a helper of the same name.
            for name in set(sys.modules) - known:
                origin = getattr(sys.modules[name], "__file__", None) or ""
                top = os.path.join(folder, name.partition(".")[0])
                if name == module.__name__ or origin.startswith((top + ".py", top + os.sep)):
                    del sys.modules[name]
        return module
