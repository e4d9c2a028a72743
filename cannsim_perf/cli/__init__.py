"""The `cannsim-perf` command: arguments in, tables out."""

import gc
import sys

_INTERRUPTED = 130


def main() -> None:
    # A run keeps millions of small objects alive, and the default would search them all again and again.
    gc.set_threshold(200_000, 10, 100)
    try:
        from cannsim_perf.cli.commands import app
        from cannsim_perf.cli.output import guard_stdout

        guard_stdout()
        try:
            app(prog_name="cannsim-perf")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # As it leaves a compiled module.
            sys.exit(_INTERRUPTED)
        from cannsim_perf.cli.failure import report

        sys.exit(report(error))
