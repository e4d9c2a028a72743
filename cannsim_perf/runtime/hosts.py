"""Host programs as ordinary blocking Python in simulated time.

One host runs at a time. Whichever blocks turns the event loop until some host can go on, and hands
over to it. A host's clock is thus always the loop's, and wall time plays no part.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
import simpy
from greenlet import getcurrent, greenlet

from cannsim_perf.device.device import World
from cannsim_perf.errors import Deadlock
from cannsim_perf.trace import NOBODY


class Host:
    def __init__(self, name: str, rank: int, fiber: greenlet) -> None:
        self.name = name
        self.rank = rank
        self.waiting_for: str | None = None
        self.fiber = fiber


class Hosts:
    def __init__(self, world: World) -> None:
        self._engine = world.engine
        self._trace = world.trace
        self.current = Host("main", 0, getcurrent())
        self._all = [self.current]
        self._runnable: deque[Host] = deque()
        self._engine.blockers[self._waits] = None

    def call(self, name: str, cost_ps: int, task: int = NOBODY) -> None:
        """Spend the time of a runtime call."""
        start_ps = self._engine.now_ps
        self.block(self._engine.after(cost_ps), None)
        self._record(name, "call", start_ps, task)

    def wait(self, name: str, event: simpy.Event, what: str) -> None:
        """Block in a runtime call until `event`."""
        start_ps = self._engine.now_ps
        self.block(event, what)
        if self._engine.now_ps > start_ps:
            self._record(name, "sync", start_ps, NOBODY)

    def block(self, event: simpy.Event, what: str | None) -> None:
        if event.processed:
            return
        me = self.current
        me.waiting_for = what
        event.callbacks.append(lambda _: self._runnable.append(me))
        while True:
            # A kernel may overflow or divide by zero; that is its result, not our warning.
            with np.errstate(all="ignore"):
                alive = self._engine.run_until(self._runnable.__len__)
            if not alive:
                raise Deadlock(
                    "the simulation is stuck:\n" + "\n".join(f"  {w}" for w in self._engine.waits())
                )
            self.current = self._runnable.popleft()
            if self.current is not me:
                self.current.fiber.switch()
            if self.current is me:
                me.waiting_for = None
                return

    def run_ranks(self, program: Callable[[int], None], ranks: int) -> None:
        """Run `program(rank)` as the host of every rank, and return when all have."""
        finished = [self._engine.event() for _ in range(ranks)]

        def run() -> None:
            rank = self.current.rank
            program(rank)
            finished[rank].succeed()

        for rank in range(ranks):
            self._all.append(Host("main", rank, greenlet(run)))
            self._runnable.append(self._all[-1])
        self.block(self._engine.all_of(finished), None)

    def _record(self, name: str, kind: str, start_ps: int, task: int) -> None:
        track = self._trace.track(self.current.rank, "host", self.current.name)
        track.add(start_ps, self._engine.now_ps, self._trace.label(name, kind), task)

    def _waits(self) -> list[str]:
        return [f"the host of rank {h.rank} waits for {h.waiting_for}" for h in self._all if h.waiting_for]
