"""How devices are joined, as data: levels of meshes, rings and switches, from the innermost out."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hwmodels.chip import Chip
from hwmodels.errors import InputError, suggest
from hwmodels.figures import FIGURES, FigureSpec
from hwmodels.yamlfile import Document, KeyPath, load_yaml, truth

FORMAT_VERSION = 1
KINDS = ("mesh", "ring", "switch")
_SHIPPED = Path(__file__).parent / "topologies"
_NUMBERS = {
    "size": FigureSpec("members", "", whole=True, most=1 << 20),
    "server": FigureSpec("devices", "", whole=True, most=1 << 20),
    "rank": FigureSpec("ranks", "", whole=True, zero_ok=True),
    "factor": FigureSpec("times", "", most=1e6),
    "rate_gb_s": FigureSpec("GB/s", ""),
    "latency_us": FigureSpec("us", "", zero_ok=True),
}


class Level(NamedTuple):
    """`size` groups of the level below. A rate or latency is a number, or the key of a chip's figure."""

    name: str
    kind: str
    size: int
    rate_gb_s: float | str
    latency_us: float | str
    shared: bool = False  # One link for each group, not for each device.
    through: bool = False  # Traffic also crosses the ports of the switch one level down.


@dataclass(frozen=True)
class Topology:
    levels: tuple[Level, ...]
    server: int  # Devices in HCCL's innermost level.
    slow_ranks: dict[int, float] = field(default_factory=dict)
    slow_links: dict[tuple[int, int], float] = field(default_factory=dict)

    @property
    def devices(self) -> int:
        return math.prod(level.size for level in self.levels)

    def spans(self) -> list[int]:
        """How many devices make one member of each level, and then the whole."""
        return list(itertools.accumulate((level.size for level in self.levels), operator.mul, initial=1))

    def tiers(self) -> list[int]:
        """How many devices a server has, and each larger group."""
        return [span for span in self.spans()[1:] if span >= self.server]


def usual_topology(chip: Chip) -> Topology:
    document = load_yaml(_SHIPPED / f"{chip.family}.yaml")
    return _Reader(document, chip, None, lambda value, _: value).read(document.data, ())


def read_topology(
    document: Document,
    at: KeyPath,
    given: Any,
    chip: Chip,
    devices: int,
    folder: Path,
    resolve: Callable[[Any, KeyPath], Any] = lambda value, _: value,
) -> Topology:
    """`given` is nothing, a file's path, or a mapping at `at`. `resolve` evaluates the mapping's expressions."""
    if isinstance(given, str):
        try:
            file = load_yaml(folder / given)
        except InputError as error:
            raise document.error(at, str(error)) from None
        topology = _Reader(file, chip, devices, lambda value, _: value).read(file.data, ())
    else:
        topology = _Reader(document, chip, devices, resolve).read({} if given is None else given, at)
    if topology.devices < devices:
        raise document.error(at, f"the topology has room for {topology.devices} devices, needs {devices}")
    return topology


@dataclass
class _Reader:
    document: Document
    chip: Chip
    devices: int | None
    resolve: Callable[[Any, KeyPath], Any]

    def read(self, data: Any, at: KeyPath) -> Topology:
        one_level = isinstance(data, dict) and "kind" in data
        self._mapping(data, at, ("version", "server", "slow", *(Level._fields if one_level else ["levels"])))
        self.document.check_version(data, at, FORMAT_VERSION)
        if one_level:
            own = {key: value for key, value in data.items() if key in Level._fields}
            levels, server = [self._level({"size": self.devices} | own, at, [])], None
        elif "levels" in data:
            levels, server = [], None
            for index, entry in enumerate(self._list(data["levels"], (*at, "levels"))):
                levels.append(self._level(entry, (*at, "levels", index), levels))
        else:
            usual = usual_topology(self.chip)
            levels, server = list(usual.levels), usual.server
        server = int(self._number(data, at, "server")) if "server" in data else server or levels[0].size
        topology = Topology(tuple(levels), server)
        if topology.tiers()[:1] != [server]:
            raise self.document.error((*at, "server"), f"found {server}, needs the number of devices up to some level")
        for index, entry in enumerate(self._list(data["slow"], (*at, "slow")) if "slow" in data else ()):
            self._slow(entry, (*at, "slow", index), topology)
        return topology

    def _level(self, entry: Any, at: KeyPath, below: list[Level]) -> Level:
        self._mapping(entry, at, Level._fields)
        kind = self.resolve(entry.get("kind"), (*at, "kind"))
        if kind not in KINDS:
            raise self.document.error((*at, "kind"), f"found {kind!r}, needs one of {', '.join(KINDS)}")
        for key in ("shared", "through"):
            if truth(entry.get(key, False)) is None:
                raise self.document.error((*at, key), f"found {entry[key]!r}, needs on or off")
        shared, through = (bool(truth(entry.get(key))) for key in ("shared", "through"))
        if through and not (below and below[-1].kind == "switch"):
            raise self.document.error((*at, "through"), "needs a switch one level down")
        figures = [
            entry[key] if self._is_figure(entry.get(key), _NUMBERS[key].unit) else self._number(entry, at, key)
            for key in ("rate_gb_s", "latency_us")
        ]
        name = str(entry.get("name", f"{kind} {len(below)}" if below else kind))
        if any(level.name == name for level in below):
            raise self.document.error((*at, "name"), f"another level is called '{name}'")
        size = int(self._number(entry, at, "size"))
        return Level(name, kind, size, figures[0], figures[1], shared, through)

    def _is_figure(self, given: Any, unit: str) -> bool:
        return isinstance(given, str) and given in self.chip and FIGURES[given].unit == unit

    def _slow(self, entry: Any, at: KeyPath, topology: Topology) -> None:
        self._mapping(entry, at, ("rank", "link", "factor"))
        given = self._list(entry["link"], (*at, "link")) if "link" in entry else [entry.get("rank")]
        ends = [int(self._number({"rank": each}, at, "rank")) for each in given]
        if ("rank" in entry) == ("link" in entry) or len(set(ends)) != len(ends) or len(ends) != 1 + ("link" in entry):
            raise self.document.error(at, "needs either `rank: R` or `link: [A, B]`, with a `factor`")
        if self.devices is not None and max(ends) >= self.devices:
            raise self.document.error(at, f"found rank {max(ends)}, and there are {self.devices}")
        if ends[0] in topology.slow_ranks if "rank" in entry else (min(ends), max(ends)) in topology.slow_links:
            raise self.document.error(at, f"{' to '.join(map(str, ends))} is slowed twice, needs one entry")
        if "rank" in entry:
            topology.slow_ranks[ends[0]] = self._number(entry, at, "factor")
        else:
            topology.slow_links[min(ends), max(ends)] = self._number(entry, at, "factor")

    def _mapping(self, data: Any, at: KeyPath, keys: tuple[str, ...]) -> None:
        if not isinstance(data, dict):
            raise self.document.error(at, f"found {data!r}, needs a mapping")
        for key in sorted(data.keys() - set(keys)):
            raise self.document.error((*at, key), f"unknown key; {suggest(key, keys)}")

    def _list(self, data: Any, at: KeyPath) -> list[Any]:
        if not isinstance(data, list) or not data:
            raise self.document.error(at, f"found {data!r}, needs a list of at least one")
        return data

    def _number(self, entry: dict[str, Any], at: KeyPath, key: str) -> float:
        if entry.get(key) is None:
            raise self.document.error(at, f"needs `{key}`")
        try:
            return _NUMBERS[key].check(self.resolve(entry[key], (*at, key)))
        except ValueError as error:
            raise self.document.error((*at, key), str(error)) from None
