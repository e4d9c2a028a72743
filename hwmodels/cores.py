"""Cube and vector cores as SimPy resources: their pipes, their buffers, and the pool that hands them out."""

from array import array
from collections import deque
from enum import Enum

import numpy as np
import simpy
from numpy.typing import NDArray

from hwmodels.chip import Chip, buffer_bytes
from hwmodels.engine import Engine
from hwmodels.pages import take_at_once, zero_pages

CUBE_PIPES = ("S", "MTE2", "MTE1", "M", "FIX")
VECTOR_PIPES = ("S", "MTE2", "V", "MTE3")
POISON_BYTE = 0xFF  # NaN in every floating-point type.


class Pipe:
    """An in-order pipe. `ends_ps` grows by one entry as each instruction's end becomes known."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self.ends_ps = array("q")
        self._engine = engine
        self._waiters: list[tuple[int, simpy.Event]] = []

    def reached(self, index: int) -> simpy.Event:
        """Fires once the end of instruction `index` is known."""
        event = simpy.Event(self._engine)
        self._waiters.append((index, event))
        return event

    def notify(self) -> None:
        """Wake those who wait for an instruction that the pipe has passed."""
        if self._waiters:
            passed = len(self.ends_ps)
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if waiter[0] < passed:
                    waiter[1].succeed()
                else:
                    self._waiters.append(waiter)


class Core:
    """One AIC or AIV."""

    def __init__(self, engine: Engine, chip: Chip, group: int, role: str) -> None:
        self.group = group
        self.role = role
        self.name = f"core {group} {role}"
        self.pipes = {name: Pipe(engine, name) for name in (CUBE_PIPES if role == "AIC" else VECTOR_PIPES)}
        self.busy = False
        self._chip = chip
        self.buffers: dict[str, NDArray[np.uint8]] = {}

    def buffer(self, name: str) -> NDArray[np.uint8]:
        """L1, L0A, L0B, L0C, BT or UB at its real capacity. As on hardware, it keeps what tasks left in it."""
        if name not in self.buffers:
            nbytes = buffer_bytes(self._chip, name)
            # Exact sums keep their rounding errors in a second half behind L0C.
            self.buffers[name] = zero_pages(nbytes * (2 if name == "L0C" else 1))
            take_at_once(self.buffers[name], 0, nbytes)
            self.buffers[name][:nbytes] = POISON_BYTE
        return self.buffers[name]


class CoreKind(Enum):
    """What a task occupies. The names are msprof's task types."""

    AI_CORE = "a cube core"
    AI_VECTOR_CORE = "a vector core"
    MIX_AIC = "a cube core with both its vector cores"


class CorePool:
    """Hands out cores, oldest request first. A request that must wait holds back only its own kind."""

    def __init__(self, engine: Engine, chip: Chip) -> None:
        self._engine = engine
        groups = [
            tuple(Core(engine, chip, group, role) for role in ("AIC", "AIV0", "AIV1"))
            for group in range(int(chip["cores.count"]))
        ]
        self.all = [core for group in groups for core in group]
        self._choices: dict[CoreKind, list[tuple[Core, ...]]] = {
            CoreKind.AI_CORE: [group[:1] for group in groups],
            CoreKind.AI_VECTOR_CORE: [(core,) for group in groups for core in group[1:]],
            CoreKind.MIX_AIC: groups,
        }
        self._queues: dict[CoreKind, deque[tuple[int, simpy.Event]]] = {kind: deque() for kind in CoreKind}
        self._serial = 0

    def request(self, kind: CoreKind) -> simpy.Event:
        """Fires with a tuple of cores, to be given back with `release`."""
        event = simpy.Event(self._engine)
        self._serial += 1
        self._queues[kind].append((self._serial, event))
        if len(self._queues[kind]) == 1:
            self._grant(kind)
        return event

    def release(self, cores: tuple[Core, ...]) -> None:
        for core in cores:
            core.busy = False
        waiting = [kind for kind in CoreKind if self._queues[kind]]
        while waiting:
            kind = min(waiting, key=lambda kind: self._queues[kind][0][0])
            if not self._grant(kind) or not self._queues[kind]:
                waiting.remove(kind)

    def _grant(self, kind: CoreKind) -> bool:
        for cores in self._choices[kind]:
            if not (cores[0].busy or any(core.busy for core in cores)):
                for core in cores:
                    core.busy = True
                self._queues[kind].popleft()[1].succeed(cores)
                return True
        return False


def core_count(chip: Chip, kind: CoreKind) -> int:
    """How many tasks of this kind the chip runs at once."""
    return int(chip["cores.count"]) * (2 if kind is CoreKind.AI_VECTOR_CORE else 1)
