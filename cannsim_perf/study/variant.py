"""One variant of a program for `compare`, in a process of its own: a program may keep state in any module."""

import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cannsim_perf.errors import Fault, InputError
from cannsim_perf.result import Result
from cannsim_perf.study.programs import simulate


def run_variant(command: Sequence[str], settings: Mapping[str, Any], **effort: bool) -> Result:
    """What the program prints goes to standard error. If it fails, that is a fault of the result."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((command, settings, effort)))
        code = subprocess.run([sys.executable, "-P", "-m", __name__, exchange], stdout=2, check=False).returncode
        if code:
            raise Fault(f"{command[0]} ended its process with the code {code}")
        outcome: Result | Exception = pickle.loads(exchange.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _serve(exchange: Path) -> None:
    command, settings, effort = pickle.loads(exchange.read_bytes())
    outcome: Result | Exception
    try:
        outcome, ending = simulate(command, False, settings, **effort)
        if isinstance(ending, InputError):
            raise ending
        if isinstance(ending, Exception):
            traceback.print_exception(ending)
            outcome.faults.append(f"the program ends with {type(ending).__name__}")
        elif isinstance(ending, SystemExit) and ending.code:
            outcome.faults.append(f"the program exits with {ending.code}")
    except (InputError, Fault) as error:
        outcome = (InputError if isinstance(error, InputError) else Fault)(str(error))
    exchange.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
