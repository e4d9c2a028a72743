"""The yardstick Y, and the cost of a whole process. Needs a Unix."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import simpy

REPEATS = 3
_TIME_PLOTS = """
import pathlib, time
from cannsim_perf import cli
from cannsim_perf.report import files

def timed(result, out, plots, save_outputs, write=files.write_run):
    times = [time.process_time()]
    for wanted in (False, True):
        written = write(result, out, wanted, save_outputs)
        times.append(time.process_time())
    pathlib.Path({log!r}).write_text(str(times[2] - 2 * times[1] + times[0]))
    return written

files.write_run = timed
cli.main()
"""


class Cost(NamedTuple):
    """`y_s` is the yardstick around that very run: the speed of a shared machine changes from minute to minute."""

    cpu_s: float
    peak_mib: float
    y_s: float

    @property
    def cpu_y(self) -> float:
        return self.cpu_s / self.y_s


def yardstick_s() -> float:
    """Y: the CPU time of a million bare SimPy timeouts over 100 processes, from a quarter of them."""
    environment = simpy.Environment()

    def tick() -> Generator[simpy.Event, None, None]:
        for _ in range(2500):
            yield environment.timeout(1)

    for _ in range(100):
        environment.process(tick())
    start = time.process_time()
    environment.run()
    return 4 * (time.process_time() - start)


def command_cost(arguments: str, repeats: int = REPEATS) -> Cost:
    return process_cost([sys.executable, "-m", "cannsim_perf", *arguments.split()], repeats)


def plots_cost(arguments: str) -> Cost:
    """The share of the pictures in one run of a command, with the import of Matplotlib."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "seconds")
        cost = process_cost([sys.executable, "-c", _TIME_PLOTS.format(log=str(log)), *arguments.split()], repeats=1)
        return cost._replace(cpu_s=float(log.read_text(encoding="utf-8")))


def process_cost(command: list[str], repeats: int = REPEATS) -> Cost:
    """The median cost in an empty folder, start-up included."""

    def once() -> Cost:
        before_s = yardstick_s()
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} exited with {process.returncode}")
        peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Cost(usage.ru_utime + usage.ru_stime, peak_mib, (before_s + yardstick_s()) / 2)

    return sorted((once() for _ in range(repeats)), key=lambda cost: cost.cpu_y)[repeats // 2]
