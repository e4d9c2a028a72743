"""The links of a topology as shared bandwidth, each direction on its own, and the routes over them."""

import itertools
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
        self.leaving: dict[int | str, list[Link]] = {}  # By sender.
        self._chip = chip
        self._paths: dict[tuple[int, int], Path] = {}
        self._spans = topology.spans()
        self._by_ends: dict[tuple[str, int | str, int | str], Link] = {}
        for (one, other), factor in topology.slow_links.items():
            self._slow(one, other, factor)
            self._slow(other, one, factor)

    def _slow(self, source: int, target: int, factor: float) -> None:
        """Without a direct link, the route gets a bottleneck of its own, so that other pairs keep their ports."""
        links, latency_ps = self.path(source, target)
        if len(links) == 1 and not any(each.shared and each.name == links[0].level for each in self.topology.levels):
            links[0].bytes_per_ps /= factor
        else:
            name, rate = f"route {source} to {target}", min(link.bytes_per_ps for link in links) / factor
            self.links[name] = Link(name, rate, "route", source)
            self._paths[source, target] = Path((*links, self.links[name]), latency_ps)

    def path(self, source: int, target: int) -> Path:
        """A route stays on the outermost level at which the two devices differ."""
        if (source, target) not in self._paths:
            levels, spans = self.topology.levels, self._spans
            at = len(levels) - 1
            while at and source // spans[at] == target // spans[at]:
                at -= 1
            links, hops = self._across(levels[at], spans[at], source, target)
            latency_ps = round(self._value(levels[at].latency_us) * 1e6) * hops
            while levels[at].through:
                at -= 1
                links += self._across(levels[at], spans[at], source, target)[0]
            self._paths[source, target] = Path(tuple(links), latency_ps)
        return self._paths[source, target]

    def _across(self, level: Level, span: int, source: int, target: int) -> tuple[list[Link], int]:
        """`span` devices make one member of the level."""
        if level.kind == "switch":
            up, down = (source - source % span, target - target % span) if level.shared else (source, target)
            links, hops = [self._link(level, up, "switch"), self._link(level, "switch", down)], 1
        else:
            stops = _stops(level, span, source, target)
            hops = len(stops) - 1
            if span == 1 or level.shared:
                links = [self._link(level, a - a % span, b - b % span) for a, b in itertools.pairwise(stops)]
            else:  # A device has a port to each group that its own is joined to.
                links = [self._link(level, a, _group(b, span)) for a, b in itertools.pairwise(stops)]
                links.append(self._link(level, _group(stops[-2], span), target))
        if level.shared:  # A slow rank slows only its own use of its group's link.
            slow = self.topology.slow_ranks
            links += [self._link(level, source, "uplink", own=True)] if source in slow else []
            links += [self._link(level, "uplink", target, own=True)] if target in slow else []
        return links, hops

    def _link(self, level: Level, source: int | str, target: int | str, own: bool = False) -> Link:
        if (key := (level.name, source, target)) not in self._by_ends:
            name = f"{level.name} {source} to {target}"
            ends = [end for end in (source, target) if isinstance(end, int)]
            factor = max(self.topology.slow_ranks.get(end, 1.0) for end in ends) if own or not level.shared else 1.0
            self.links[name] = self._by_ends[key] = Link(
                name, self._value(level.rate_gb_s) / 1e3 / factor, level.name, ends[0]
            )
            self.leaving.setdefault(source, []).append(self.links[name])
        return self._by_ends[key]

    def _value(self, given: float | str) -> float:
        """A rate that names one of the chip's links has that link's efficiency."""
        if not isinstance(given, str):
            return given
        efficiency = given.replace("_gb_s", "_efficiency")
        return self._chip[given] * (self._chip[efficiency] if efficiency != given and efficiency in self._chip else 1)


def _stops(level: Level, span: int, source: int, target: int) -> list[int]:
    """The source, and its like in each group on the way. A ring is taken the shorter way round."""
    first, last = source // span % level.size, target // span % level.size
    ahead = (last - first) % level.size
    if level.kind == "mesh":
        members = [first, last]
    elif 2 * ahead <= level.size:
        members = [(first + hop) % level.size for hop in range(ahead + 1)]
    else:
        members = [(first - hop) % level.size for hop in range(level.size - ahead + 1)]
    return [source + (member - first) * span for member in members]


def _group(device: int, span: int) -> str:
    first = device - device % span
    return f"{first}-{first + span - 1}"
