"""SimPy's event loop in integer picoseconds, with its three traps closed.

SimPy returns quietly when every process is stuck, rebuilds exceptions from their `args`, and
accepts a NaN delay. Here a caller sees the stall, gets the original exception, and delays are integers.
"""

import operator
from collections.abc import Callable, Generator
from typing import Any

import simpy
from simpy.core import EmptySchedule

Steps = Generator[simpy.Event, Any, None]


class Engine(simpy.Environment):
    def __init__(self) -> None:
        super().__init__(0)
        self.failure: BaseException | None = None
        self._horizon_ps = 0
        self._deadlines_ps: list[int] = []
        # Whatever can block registers a way to say what it waits for, until it is done.
        self.blockers: dict[Callable[[], list[str]], None] = {}

    @property
    def now_ps(self) -> int:
        return self._now  # type: ignore[return-value]

    @property
    def horizon_ps(self) -> int:
        """Up to here, the hardware has something scheduled."""
        return max([self._horizon_ps, *self._deadlines_ps])

    @property
    def events(self) -> int:
        """About how many have been scheduled. SimPy's counter cannot be read without adding one."""
        return next(self._eid)

    def after(self, delay_ps: int) -> simpy.Timeout:
        """A delay in the hardware."""
        if (end_ps := self._now + delay_ps) > self._horizon_ps:
            self._horizon_ps = end_ps  # type: ignore[assignment]
        return simpy.Timeout(self, operator.index(delay_ps))

    def alarm(self, delay_ps: int) -> simpy.Timeout:
        """A delay that is no sign of the hardware's progress, such as a host's."""
        return simpy.Timeout(self, operator.index(delay_ps))

    def within(self, event: simpy.Event, limit_ps: int) -> Steps:
        """Wait for `event` under a watchdog in the hardware, which counts as scheduled only while the wait lasts."""
        deadline_ps = self.now_ps + limit_ps
        self._deadlines_ps.append(deadline_ps)
        yield event | self.alarm(limit_ps)
        self._deadlines_ps.remove(deadline_ps)

    def spawn(self, steps: Steps) -> simpy.Process:
        """Start a process. An exception in it ends `run_until` as it is."""
        return self.process(self._guarded(steps))

    def _guarded(self, steps: Steps) -> Steps:
        try:
            yield from steps
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = self.failure or error
            yield self.event()

    def run_until(self, reached: Callable[[], object]) -> bool:
        """Process events until `reached()` holds. False if nothing is left to happen before that."""
        try:
            while self.failure is None and not reached():
                self.step()
        except EmptySchedule:
            return False
        if self.failure is not None:
            raise self.failure
        return True

    def waits(self) -> list[str]:
        """Who waits for what, a line each."""
        return [line for describe in self.blockers for line in describe()]
