"""Streams, which run their tasks in order, and the markers by which one waits for another."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import simpy

from cannsim_perf.device.device import Hardware, Usage
from cannsim_perf.runtime.ledger import Ledger
from hwmodels.chip import time_ps
from hwmodels.engine import Steps

# Called as a task starts. What it returns is called as the task ends, and gives the mismatches.
Check = Callable[[], Callable[[], list[str]]]


@dataclass(eq=False)
class Work:
    """A kernel or a copy. It may be submitted any number of times."""

    name: str
    kind: str
    run: Callable[[Usage], Steps]
    instructions: int = 0
    check: Check | None = None


class Marker:
    """A point in a stream. It may be waited for before it is recorded."""

    def __init__(self, engine: simpy.Environment, name: str) -> None:
        self.name = name
        self.reached = engine.event()


@dataclass
class _Entry:
    work: Work | None = None
    task: int = 0
    record: Marker | None = None
    wait: Marker | None = None


class Queue:
    """The device's side of a stream."""

    def __init__(self, hardware: Hardware, name: str, ledger: Ledger) -> None:
        self.hardware = hardware
        self.name = name
        self._ledger = ledger
        self._engine = hardware.world.engine
        self._entries: deque[_Entry] = deque()

    def __str__(self) -> str:
        return f"stream '{self.name}' of rank {self.hardware.index}"

    def submit(self, work: Work, task: int) -> None:
        self._ledger.expect(work.name, work.kind, self.hardware.index, self.name)
        self.hardware.world.instructions_submitted += work.instructions
        self._push(_Entry(work, task))

    def record(self, marker: Marker) -> Marker:
        self._push(_Entry(record=marker))
        return marker

    def wait(self, marker: Marker) -> None:
        self._push(_Entry(wait=marker))

    def _push(self, entry: _Entry) -> None:
        self._entries.append(entry)
        if len(self._entries) == 1:
            self._engine.spawn(self._serve())

    def _serve(self) -> Steps:
        self._engine.blockers[self._waits] = None
        while self._entries:
            entry = self._entries[0]
            if entry.work is not None:
                yield self._engine.after(time_ps(self.hardware.world.chip, "launch.task_gap_us"))
                yield self._engine.spawn(self._execute(entry.work, entry.task))
            elif entry.wait is not None:
                yield entry.wait.reached
            elif entry.record is not None:
                entry.record.reached.succeed()
            self._entries.popleft()
        del self._engine.blockers[self._waits]

    def _execute(self, work: Work, task: int) -> Steps:
        trace, rank, start_ps = self.hardware.world.trace, self.hardware.index, self._engine.now_ps
        usage = Usage(task, work.name)
        compare = work.check() if work.check else None
        yield from work.run(usage)
        end_ps = self._engine.now_ps
        trace.track(rank, "streams", self.name).add(start_ps, end_ps, trace.label(work.name, work.kind), task)
        self._ledger.enter(usage, rank, start_ps, end_ps, compare() if compare else None)

    def _waits(self) -> list[str]:
        head = self._entries[0]
        if head.work is not None:
            return [f"{self} is running '{head.work.name}'"]
        held = next((f", which holds back '{e.work.name}'" for e in self._entries if e.work is not None), "")
        return [f"{self} waits for {head.wait.name}{held}"] if head.wait else []
