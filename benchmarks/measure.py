"""The yardstick Y, and the cost of a whole process. Needs a Unix."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from typing import NamedTuple

import simpy

REPEATS = 3


class Cost(NamedTuple):
    cpu_s: float
    peak_mib: float


def yardstick_s() -> float:
    """Y: the CPU time of a million bare SimPy timeouts over 100 processes."""

    def once() -> float:
        environment = simpy.Environment()

        def tick() -> Generator[simpy.Event, None, None]:
            for _ in range(10_000):
                yield environment.timeout(1)

        for _ in range(100):
            environment.process(tick())
        start = time.process_time()
        environment.run()
        return time.process_time() - start

    return statistics.median(once() for _ in range(REPEATS))


def command_cost(arguments: str, repeats: int = REPEATS) -> Cost:
    return process_cost([sys.executable, "-m", "cannsim_perf", *arguments.split()], repeats)


def process_cost(command: list[str], repeats: int = REPEATS) -> Cost:
    """The median cost in an empty folder, start-up included."""

    def once() -> Cost:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} exited with {process.returncode}")
        return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))

    return sorted(once() for _ in range(repeats))[repeats // 2]
