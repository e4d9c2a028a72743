"""Runs a schedule. A move starts when both its ranks have reached its round."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import simpy

from cannsim_perf.comm.calls import Call
from cannsim_perf.comm.schedule import Move, Round, steps_of
from cannsim_perf.device.device import Hardware, Usage
from cannsim_perf.dtypes import Array
from cannsim_perf.runtime.buffers import Region
from hwmodels.chip import bytes_per_ps, time_ps
from hwmodels.engine import Steps
from hwmodels.network import Link
from hwmodels.sharing import Bandwidth, Route

_REDUCE = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass
class Member:
    """One rank in one collective. `buffers` are its input, its output and its stage."""

    hardware: Hardware
    usage: Usage
    buffers: Sequence[Region | None]
    pipes: Bandwidth | None = None
    pending: int = 0
    round_done: simpy.Event | None = None
    routes: dict[tuple[int, bool], tuple[Route, int, tuple[Link, ...]]] = field(default_factory=dict)


class Execution:
    def __init__(self, call: Call, rounds: list[Round], ranks: int, engine: str) -> None:
        self.link_bytes: Counter[str] = Counter()
        self.steps = steps_of(rounds)
        self._call = call
        self._engine_name = engine
        self._members: dict[int, Member] = {}
        self._half_reached: set[int] = set()
        self._rounds: list[list[list[Move]]] = [[] for _ in range(ranks)]
        for moves in rounds:
            mine: dict[int, list[Move]] = {}
            for move in moves:
                mine.setdefault(move.sender, []).append(move)
                if move.receiver != move.sender:
                    mine.setdefault(move.receiver, []).append(move)
            for rank, own in mine.items():
                self._rounds[rank].append(own)

    def run(self, rank: int, member: Member) -> Steps:
        self._members[rank] = member
        world = member.hardware.world
        step_ps = time_ps(world.chip, f"hccl.{self._engine_name}_step_us")
        for moves in self._rounds[rank]:
            if any(move.sender != move.receiver for move in moves):
                yield world.engine.after(step_ps)
            member.pending, member.round_done = len(moves), world.engine.event()
            for move in moves:
                if move.sender == move.receiver or id(move) in self._half_reached:
                    self._half_reached.discard(id(move))
                    self._start(move)
                else:
                    self._half_reached.add(id(move))
            yield member.round_done

    def _start(self, move: Move) -> None:
        sender, receiver = self._members[move.sender], self._members[move.receiver]
        world, key = sender.hardware.world, (move.receiver, move.reduces)
        if key not in sender.routes:
            sender.routes[key] = self._route(sender, receiver, move.reduces)
        route, latency_ps, links = sender.routes[key]
        nbytes = sum(count for _, _, count in move.segments) * self._call.dtype.itemsize
        sender.usage.hbm_bytes += nbytes * (2 + move.reduces)
        sender.usage.link_bytes += nbytes * bool(links)
        for link in links:
            self.link_bytes[link.name] += nbytes
        done = world.over_links(route, nbytes, links, latency_ps, sender.usage)
        done.callbacks.append(partial(self._finish, move, sender, receiver))

    def _route(self, sender: Member, receiver: Member, reduces: bool) -> tuple[Route, int, tuple[Link, ...]]:
        """A reduction also reads its target."""
        world, source, target = sender.hardware.world, sender.hardware.npu.hbm, receiver.hardware.npu.hbm
        pipes = () if sender.pipes is None else ((sender.pipes, 1.0),)
        if sender is not receiver:
            links, latency_ps = world.network.path(sender.hardware.index, receiver.hardware.index)
            return (
                Route(((source, 1.0), *((link, 1.0) for link in links), (target, 1.0 + reduces), *pipes)),
                latency_ps,
                links,
            )
        if pipes:
            return Route(((source, 2.0 + reduces), *pipes)), 0, ()
        rate = f"hccl.{'ccu_' * (self._engine_name == 'ccu')}{'reduce' if reduces else 'copy'}_gb_s"
        return Route(((source, 2.0 + reduces),), bytes_per_ps(world.chip, rate)), 0, ()

    def _finish(self, move: Move, sender: Member, receiver: Member, _: Any) -> None:
        if sender.hardware.world.data:
            for start, at, count in move.segments:
                source = self._elements(sender.buffers[move.source], start, count)
                target = self._elements(receiver.buffers[move.target], at, count)
                if move.reduces:
                    _REDUCE[str(self._call.reduce)](target, source, out=target)
                else:
                    target[...] = source
        for member in (sender,) if sender is receiver else (sender, receiver):
            member.pending -= 1
            if not member.pending and member.round_done is not None:
                member.round_done.succeed()

    def _elements(self, buffer: Region | None, start: int, count: int) -> Array:
        assert buffer is not None
        dtype = self._call.dtype
        first = buffer.offset + start * dtype.itemsize
        return np.ndarray(count, dtype.numpy, buffer.block.backed(first, first + count * dtype.itemsize), first)
