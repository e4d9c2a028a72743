"""Shows on standard error that a long run is moving. A short run shows nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cannsim_perf.trace import PS_PER_US

_FIRST_S = 2.0
_TERMINAL_EVERY_S = 0.25
_LOG_EVERY_S = 10.0


@contextmanager
def progress_line(title: str) -> Iterator[Callable[[int, int, int], None]]:
    terminal = sys.stderr.isatty()
    due, width = time.monotonic() + _FIRST_S, 0

    def show(issued: int, submitted: int, now_ps: int) -> None:
        nonlocal due, width
        if (now := time.monotonic()) >= due:
            due = now + (_TERMINAL_EVERY_S if terminal else _LOG_EVERY_S)
            of = f" of {submitted:,}" if submitted >= issued else ""
            line = f"{title}: {issued:,}{of} instructions, {now_ps / PS_PER_US:,.0f} us simulated"
            width = max(width, len(line))
            print(f"\r{line:{width}}" if terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if terminal and width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
