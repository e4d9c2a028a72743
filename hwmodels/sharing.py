"""Max-min fair sharing of bandwidth. One solver serves L2, HBM and the links.

Transfers on the same route move at the same rate, so the solver works on routes. It settles once per
instant, and only for the routes that share a resource with a change, unless some route is very wide.
"""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import simpy

from hwmodels import filling
from hwmodels.engine import Engine
from hwmodels.meter import Meter

_WIDE = 40  # Resources on a route, beyond which arrays solve faster than dictionaries.


class Bandwidth:
    """A resource that transfers share."""

    def __init__(self, name: str, bytes_per_ps: float) -> None:
        self.name = name
        self.bytes_per_ps = bytes_per_ps
        self.moved_bytes = 0.0
        self.groups: dict[_Group, float] = {}  # With each one's weight here.

    def carried_bytes(self, now_ps: int) -> float:
        """`moved_bytes` counts a transfer as it starts. This leaves out what is yet to move."""
        left = 0.0
        for group, weight in self.groups.items():
            served = group.served + group.rate * (now_ps - group.since_ps)
            left += weight * sum([max(0, flow[0] - served) for flow in group.flows])
        return self.moved_bytes - left


class Route(NamedTuple):
    """`loads` pairs each resource crossed with the bytes it carries per byte of the transfer."""

    loads: tuple[tuple[Bandwidth, float], ...]
    cap_bytes_per_ps: float = math.inf


class _Group:
    """The transfers under way on one route. `served` is the progress that each of them has shared in."""

    __slots__ = ("arrays", "cap", "due_ps", "flows", "loads", "rate", "route", "served", "since_ps")

    def __init__(self, route: Route, now_ps: int) -> None:
        self.route = route
        self.loads, self.cap = route
        self.flows: list[tuple[float, int, simpy.Event]] = []
        self.rate = self.served = 0.0
        self.since_ps = now_ps
        self.due_ps = -1
        self.arrays: filling.Loads | None = None

    def catch_up(self, now_ps: int) -> None:
        self.served += self.rate * (now_ps - self.since_ps)
        self.since_ps = now_ps


class FairShare:
    def __init__(self, engine: Engine) -> None:
        self.meter = Meter()
        self._engine = engine
        self._groups: dict[Route, _Group] = {}
        self._starts: list[tuple[int, int, Route, float, simpy.Event]] = []
        self._finishes: list[tuple[int, int, _Group]] = []
        self._alarms: list[int] = []
        self._serial = 0
        self._wide = 0  # How many groups cross more than _WIDE resources.
        self._numbers: dict[Bandwidth, int] = {}
        self._capacities: list[float] = []

    def transfer(self, route: Route, nbytes: float, start_ps: int = 0) -> simpy.Event:
        """Move `nbytes`, from `start_ps` on or now if that is later. The event fires with the last byte."""
        done = simpy.Event(self._engine)
        start_ps = max(start_ps, self._engine.now_ps)
        self._serial += 1
        heapq.heappush(self._starts, (start_ps, self._serial, route, nbytes, done))
        self._wake_at(start_ps)
        return done

    def _wake_at(self, time_ps: int) -> None:
        if not self._alarms or time_ps < self._alarms[0]:
            heapq.heappush(self._alarms, time_ps)
            self._engine.after(time_ps - self._engine.now_ps).callbacks.append(self._settle)

    def _settle(self, _alarm: simpy.Event) -> None:
        now = heapq.heappop(self._alarms)
        if now >= self.meter.due_ps:
            self.meter.sample(now)
        starts, finishes = self._starts, self._finishes
        changed: dict[_Group, None] = {}
        while finishes and finishes[0][0] <= now:
            due, _, group = heapq.heappop(finishes)
            if due == group.due_ps:
                group.catch_up(now)
                group.due_ps = -1
                # Due times are rounded, so whatever is within half a picosecond of its end is done.
                reach = max(group.flows[0][0], group.served + group.rate / 2)
                while group.flows and group.flows[0][0] <= reach:
                    heapq.heappop(group.flows)[2].succeed()
                changed[group] = None
        while starts and starts[0][0] <= now:
            _, serial, route, nbytes, done = heapq.heappop(starts)
            group = self._groups.get(route) or self._open(route, now)
            group.catch_up(now)
            heapq.heappush(group.flows, (group.served + nbytes, serial, done))
            for resource, weight in group.loads:
                resource.moved_bytes += nbytes * weight
            changed[group] = None
        if changed:
            self._reschedule(changed, now)
        while finishes and finishes[0][0] != finishes[0][2].due_ps:
            heapq.heappop(finishes)
        if starts or finishes:
            self._wake_at((finishes if not starts or (finishes and finishes[0][0] < starts[0][0]) else starts)[0][0])

    def _open(self, route: Route, now_ps: int) -> _Group:
        group = self._groups[route] = _Group(route, now_ps)
        self._wide += len(route.loads) > _WIDE
        for resource, weight in route.loads:
            resource.groups[group] = weight
        return group

    def _reschedule(self, changed: dict[_Group, None], now: int) -> None:
        for group in changed:
            if not group.flows:
                del self._groups[group.route]
                self._wide -= len(group.loads) > _WIDE
                for resource, _ in group.loads:
                    del resource.groups[group]
        for group, rate in (self._all_rates() if self._wide else _fair_rates(_connected(changed))).items():
            if rate != group.rate or group in changed:
                group.served += group.rate * (now - group.since_ps)
                group.rate, group.since_ps = rate, now
                left_ps = round((group.flows[0][0] - group.served) / rate)
                group.due_ps = now + left_ps if left_ps > 0 else now
                self._serial += 1
                heapq.heappush(self._finishes, (group.due_ps, self._serial, group))

    def _all_rates(self) -> dict[_Group, float]:
        """Wide routes connect nearly everything, so all groups are solved together."""
        loads = []
        for group in self._groups.values():
            if group.arrays is None:
                weights: dict[int, float] = {}
                for resource, weight in group.loads:
                    if (number := self._numbers.setdefault(resource, len(self._numbers))) == len(self._capacities):
                        self._capacities.append(resource.bytes_per_ps)
                    weights[number] = weights.get(number, 0) + weight
                group.arrays = filling.Loads(np.array(list(weights), np.intp), np.array(list(weights.values())))
            own, count = group.arrays, len(group.flows)
            loads.append(own if count == 1 else own._replace(weights=own.weights * count))
        rates = filling.fair_rates(loads, [group.cap for group in self._groups.values()], self._capacities)
        return dict(zip(self._groups.values(), rates, strict=True))


def _connected(changed: Iterable[_Group]) -> list[_Group]:
    """The live groups whose rate can depend on one of `changed`."""
    queue = list(changed)
    found = set(queue)
    seen: set[Bandwidth] = set()
    for group in queue:
        for resource, _ in group.loads:
            if resource not in seen:
                seen.add(resource)
                for other in resource.groups:
                    if other not in found:
                        found.add(other)
                        queue.append(other)
    return [group for group in queue if group.flows]


def _fair_rates(groups: list[_Group]) -> dict[_Group, float]:
    """Progressive filling: all rates rise together, and each stops at its cap or at a full resource."""
    demand: dict[Bandwidth, float] = {}
    room: dict[Bandwidth, float] = {}
    for group in groups:
        count = len(group.flows)
        for resource, weight in group.loads:
            if resource in demand:
                demand[resource] += weight * count
            else:
                demand[resource], room[resource] = weight * count, resource.bytes_per_ps
    rates: dict[_Group, float] = {}
    while groups:
        level = math.inf
        for resource, load in demand.items():
            if load > 1e-9 and room[resource] < level * load:
                level = room[resource] / load
        stopping: Iterable[_Group] = [group for group in groups if group.cap <= level]
        if not stopping:
            # Like links fill together. Taking them one at a time would be quadratic in the ranks.
            stopping = held = dict[_Group, float]()
            for resource, load in demand.items():
                if load > 1e-9 and room[resource] <= level * load * (1 + 1e-12):
                    held.update(resource.groups)
                    demand[resource] = 0.0
        stopped = [group for group in stopping if group not in rates] if rates else list(stopping)
        for group in stopped:
            rates[group] = group.cap if group.cap < level else level
        if len(stopped) == len(groups):
            break
        for group in stopped:
            for resource, weight in group.loads:
                load = weight * len(group.flows)
                demand[resource] -= load
                room[resource] -= load * rates[group]
        groups = [group for group in groups if group not in rates]
    return rates
