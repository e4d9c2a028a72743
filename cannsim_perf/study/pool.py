"""Runs independent simulations on this computer's cores."""

import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from cannsim_perf.errors import InputError
from cannsim_perf.report.progress import count_line

Job = TypeVar("Job")
Answer = TypeVar("Answer")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(function: Callable[[Job], Answer], jobs: Sequence[Job], workers: int | None, title: str) -> list[Answer]:
    """The answers in the order of the jobs. Without a `title` it shows no progress."""
    workers = min(workers or core_count(), len(jobs))
    with count_line(title, len(jobs)) as advance:
        if workers <= 1:
            return [(function(job), advance())[0] for job in jobs]
        # Ctrl-C reaches the workers too, and each would print a traceback.
        pool = ProcessPoolExecutor(workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_DFL))
        try:
            futures = [pool.submit(function, job) for job in jobs]
            for future in as_completed(futures):
                future.result()
                advance()
            return [future.result() for future in futures]
        except BrokenProcessPool:
            raise InputError("a worker was killed, perhaps for want of memory; try fewer --jobs") from None
        finally:
            pool.shutdown(cancel_futures=True)
