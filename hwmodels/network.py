"""The links of a topology as shared bandwidth, each direction on its own, and the routes over them."""

import itertools
import math
from typing import NamedTuple

from hwmodels.chip import Chip
from hwmodels.sharing import Bandwidth
from hwmodels.topology import Level, Topology


class Link(Bandwidth):
    """One direction. `device` is the one it is listed under: its sender, or the receiver of a switch's port."""

    def __init__(self, name: str, bytes_per_ps: float, level: str, device: int) -> None:
        super().__init__(name, bytes_per_ps)
        self.level = level
        self.device = device


class Path(NamedTuple):
    links: tuple[Link, ...]
    latency_ps: int


class Network:
    def __init__(self, chip: Chip, topology: Topology) -> None:
        self.topology = topology
        self.links: dict[str, Link] = {}
        self._chip = chip
        self._paths: dict[tuple[int, int], Path] = {}
        slowed: dict[Link, float] = {}
        for (one, other), factor in topology.slow_links.items():
            slowed |= dict.fromkeys((*self.path(one, other).links, *self.path(other, one).links), factor)
        for link, factor in slowed.items():
            link.bytes_per_ps /= factor

    def path(self, source: int, target: int) -> Path:
        """A route stays on the outermost level at which the two devices differ."""
        if (source, target) not in self._paths:
            levels, spans = self.topology.levels, self._spans()
            at = max(index for index, span in enumerate(spans[:-1]) if source // span != target // span)
            links, hops = self._across(levels[at], spans[at], source, target)
            latency_ps = round(self._value(levels[at].latency_us) * 1e6) * hops
            while levels[at].through:
                at -= 1
                links += self._across(levels[at], spans[at], source, target)[0]
            self._paths[source, target] = Path(tuple(links), latency_ps)
        return self._paths[source, target]

    def _spans(self) -> list[int]:
        return [
            math.prod(level.size for level in self.topology.levels[:at]) for at in range(len(self.topology.levels) + 1)
        ]

    def _across(self, level: Level, span: int, source: int, target: int) -> tuple[list[Link], int]:
        """`span` devices make one member of the level."""
        if level.shared:
            source, target = source - source % span, target - target % span
        if level.kind == "switch":
            return [self._link(level, source, None), self._link(level, None, target)], 1
        # A device's link leads to its like in the other group; the way within that group is not modelled.
        first, last = source // span % level.size, target // span % level.size
        ahead = (last - first) % level.size
        if level.kind == "mesh":
            members = [first, last]
        elif 2 * ahead <= level.size:
            members = [(first + hop) % level.size for hop in range(ahead + 1)]
        else:
            members = [(first - hop) % level.size for hop in range(level.size - ahead + 1)]
        stops = [source + (member - first) * span for member in members]
        return [self._link(level, *pair) for pair in itertools.pairwise(stops)], len(stops) - 1

    def _link(self, level: Level, source: int | None, target: int | None) -> Link:
        name = f"{level.name} {'switch' if source is None else source} to {'switch' if target is None else target}"
        if name not in self.links:
            ends = [end for end in (source, target) if end is not None]
            factor = max(self.topology.slow_ranks.get(end, 1.0) for end in ends)
            self.links[name] = Link(name, self._value(level.rate_gb_s) / 1e3 / factor, level.name, ends[0])
        return self.links[name]

    def _value(self, given: float | str) -> float:
        return self._chip[given] if isinstance(given, str) else given
