"""Finds chip files by name and reads them, following `extends`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hwmodels.chip import FAMILIES, STATUSES, Chip, Figure
from hwmodels.errors import InputError, suggest
from hwmodels.figures import FIGURES
from hwmodels.yamlfile import Document, KeyPath, load_yaml

FORMAT_VERSION = 1
_SHIPPED = Path(__file__).parent / "chips"
_HEADER_KEYS = ("version", "name", "soc_name", "family", "extends", "sources")
_FIGURE_KEYS = ("value", "unit", "source", "status")
_GROUPS = list(dict.fromkeys(key.partition(".")[0] for key in FIGURES))
# SoC names whose figures are those of a shipped chip of another name.
_ALIASES = {
    "910_9381": "910C",
    "910_9382": "910C",
    "950": "950PR",
    "950PR_9589": "950PR",
    "950PR_9579": "950PR-28",
    "950DT_9581": "950DT",
}


def chip_names() -> list[str]:
    """The short names of the shipped chips."""
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_chip(name_or_path: str | os.PathLike[str], relative_to: str | os.PathLike[str] = "") -> Chip:
    """A shipped chip by short or SoC name, or a chip file. Raises InputError."""
    path = _locate(os.fspath(name_or_path), Path(relative_to))
    found = _read(path, ())
    if missing := [key for key, spec in FIGURES.items() if not spec.optional and key not in found.figures]:
        raise InputError(
            f"{path}:1: {len(missing)} figures are missing, the first being {missing[0]}; "
            "give them all, or start from a shipped chip with `extends`"
        )
    try:
        return Chip(found.name, found.soc_name or found.name, found.family, found.figures, found.sources)
    except InputError as error:
        raise InputError(f"{path}:1: {error}") from None


def is_shipped(name_or_path: str) -> bool:
    return _locate(name_or_path, Path()).parent == _SHIPPED


def lineage(name_or_path: str) -> list[Path]:
    """A chip's file, and those that it extends."""
    return _read(_locate(name_or_path, Path()), ()).files


@dataclass
class _Description:
    name: str = ""
    soc_name: str = ""
    family: str = "a2"
    files: list[Path] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)


def _locate(name: str, folder: Path) -> Path:
    known = {short.upper(): short for short in chip_names()} | _ALIASES
    if short := known.get(name.strip().upper().removeprefix("ASCEND").strip(" _-")):
        return _SHIPPED / f"{short}.yaml"
    if os.path.isfile(folder / name):
        return folder / name
    if name.lower().endswith((".yaml", ".yml")):
        raise InputError(f"no chip file at {folder / name}")
    raise InputError(f"no chip named '{name}'; give a chip file or one of {', '.join(chip_names())}")


def _read(path: Path, children: tuple[Path, ...]) -> _Description:
    document = load_yaml(path)
    data = document.data
    if not isinstance(data, dict):
        raise document.error((), "a chip file is a mapping, such as `extends: 950PR` and the figures to change")
    document.check_version(data, (), FORMAT_VERSION)
    found = _Description()
    if "extends" in data:
        try:
            parent = _locate(_text(document, ("extends",), data["extends"]), path.parent)
        except InputError as error:
            raise document.error(("extends",), str(error)) from None
        below = (*children, path.resolve())
        if parent.resolve() in below:
            raise document.error(("extends",), f"{parent} extends this file in turn")
        found = _read(parent, below)
    found.files.append(path.resolve())
    found.name = _text(document, ("name",), data.get("name", path.stem))
    if "soc_name" in data:
        found.soc_name = _text(document, ("soc_name",), data["soc_name"])
    found.family = data.get("family", found.family)
    if found.family not in FAMILIES:
        raise document.error(("family",), f"found {found.family!r}, needs a2 (910B), a3 (910C) or a5 (950)")
    if not isinstance(sources := data.get("sources", {}), dict):
        raise document.error(("sources",), f"found {sources!r}, needs a mapping of short names to citations")
    found.sources |= {key: _text(document, ("sources", key), text) for key, text in sources.items()}
    given: set[str] = set()
    for key, at, entry in _figure_entries(document):
        if key in given:
            raise document.error(at, f"{key} is given twice")
        given.add(key)
        if entry is None and FIGURES[key].optional:
            found.figures.pop(key, None)
        else:
            found.figures[key] = _figure(document, key, at, entry, path.name)
    return found


def _text(document: Document, at: KeyPath, value: Any) -> str:
    if value is None or isinstance(value, dict | list | bool):
        raise document.error(at, f"found {value!r}, needs text")
    return str(value)


def _figure_entries(document: Document) -> Iterator[tuple[str, KeyPath, Any]]:
    for group, entries in document.data.items():
        if group in FIGURES:
            yield group, (group,), entries
        elif group in _GROUPS:
            if not isinstance(entries, dict):
                raise document.error((group,), f"found {entries!r}, needs a mapping of figures")
            names = [key.partition(".")[2] for key in FIGURES if key.startswith(f"{group}.")]
            for name, entry in entries.items():
                if name not in names:
                    raise document.error((group, name), f"no such figure; {suggest(name, names)}")
                yield f"{group}.{name}", (group, name), entry
        elif group not in _HEADER_KEYS:
            known = FIGURES if "." in group else [*_HEADER_KEYS, *_GROUPS]
            raise document.error((group,), f"unknown key; {suggest(group, known)}")


def _figure(document: Document, key: str, at: KeyPath, entry: Any, file_name: str) -> Figure:
    entry = entry if isinstance(entry, dict) else {"value": entry}
    for name in entry:
        if name not in _FIGURE_KEYS:
            raise document.error((*at, name), f"unknown key; {suggest(name, _FIGURE_KEYS)}")
    if "value" not in entry:
        raise document.error(at, "needs a `value`")
    status = entry.get("status", "assumed")
    if status not in STATUSES:
        raise document.error((*at, "status"), f"found {status!r}, needs one of {', '.join(STATUSES)}")
    try:
        value = FIGURES[key].check(f"{entry['value']} {entry['unit']}" if "unit" in entry else entry["value"])
    except ValueError as error:
        raise document.error(at, str(error)) from None
    source = _text(document, (*at, "source"), entry.get("source", file_name))
    return Figure(value, FIGURES[key].unit, source, status)
