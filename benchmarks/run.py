"""Measures the simulator's own speed and prints a table. Exits with 1 if a target is missed.

python benchmarks/run.py
"""

import math
import sys

from measure import command_cost, yardstick_s

# The command, and the most that it may take in Y and in MiB.
CASES = [("compare dualdst/mega --no-plots", 2.0, 400.0), ("--help", 0.15, math.inf)]


def main() -> int:
    y_s = yardstick_s()
    print(f"Y = {y_s:.2f} s\n\n| Command | CPU time | Peak memory | Target |\n|---|---|---|---|")
    missed = False
    for arguments, most_y, most_mib in CASES:
        cpu_s, peak_mib = command_cost(arguments)
        met = cpu_s / y_s <= most_y and peak_mib <= most_mib
        missed |= not met
        target = f"{most_y:g} Y" + (f", {most_mib:g} MiB" if most_mib < math.inf else "")
        verdict = "met" if met else "MISSED"
        print(f"| `{arguments}` | {cpu_s / y_s:.2f} Y | {peak_mib:.0f} MiB | {target}: {verdict} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
