"""Measures the simulator's own speed and rewrites the table in docs/performance.md. Exits with 1 if a target is missed.

python benchmarks/run.py
"""

import compileall
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import comparisons
from measure import Cost, command_cost, plots_cost, yardstick_s

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MOE = "run moe/round_trip --set ranks=256 --set bs=128 --set hidden=7168 --set top_k=8 --set experts=256 --no-data"
REPEATS = f"run {Path(__file__).absolute().with_name('repeats.yaml')} --no-data --no-trace --set count="
MATMUL_INSTRUCTIONS = 115_200


class Row(NamedTuple):
    case: str
    cost: Cost
    beside: str
    target: str
    met: bool | None


def matmul(size: int) -> str:
    return f"run examples/matmul --set m={size} --set k={size} --set n={size}"


def rows() -> Iterator[Row]:
    def within(case: str, arguments: str, most_y: float, most_mib: float, beside: str = "") -> Row:
        cost = command_cost(arguments + " --no-plots" * (arguments != "--help"))
        target = f"{most_y:g} Y" + (f", {most_mib:g} MiB" if most_mib < math.inf else "")
        return Row(case, cost, beside, target, cost.cpu_y <= most_y and cost.peak_mib <= most_mib)

    def against(
        case: str, arguments: str, name: str, peer: Cost | None, most: float, target: str, most_mib: float = math.inf
    ) -> Row:
        cost = command_cost(f"{arguments} --no-plots")
        if peer is None:
            return Row(case, cost, f"{name} is not installed", target, None)
        ratio = cost.cpu_s / peer.cpu_s
        ours = f"{ratio:.1f} times that" if ratio > 1 else f"{1 / ratio:.1f} times faster"
        beside = (
            f"{name}: {peer.cpu_s:.1f} s" + f", {peer.peak_mib:.0f} MiB" * bool(peer.peak_mib) + f"; ours is {ours}"
        )
        return Row(case, cost, beside, target, ratio <= most and cost.peak_mib <= most_mib)

    yield within(
        "`compare dualdst/mega`, verified", "compare dualdst/mega", 1, 300, "PyPTO compiles for 2 to 5 min (cited)"
    )
    folded = within("Matmul, 4096 cubed, `--no-data`", f"{matmul(4096)} --no-data", 1, 200)
    yield folded._replace(beside=f"msKPP: 11 Y (cited); ours is {11 / folded.cost.cpu_y:.0f} times faster")
    full = command_cost(f"{matmul(4096)} --no-data --full --no-plots")
    rate = MATMUL_INSTRUCTIONS / full.cpu_y
    yield Row("The same, `--full`", full, f"{rate:,.0f} instructions per Y", "40,000", rate >= 40_000)
    floor = Cost(comparisons.numpy_product_s(), 0, yardstick_s())
    yield against("The same with data, `--no-verify`", f"{matmul(4096)} --no-verify", "NumPy", floor, 3, "3 times")
    yield against("512 cubed, verified", matmul(512), "SCALE-Sim", comparisons.scalesim(), 1 / 20, "20 times faster")
    yield within("16384 cubed, `--no-data`", f"{matmul(16384)} --no-data", 2, 500)
    ring = "run examples/all_reduce --set ranks=256 --set algorithm=ring"
    case = "Ring all-reduce, 256 ranks, 1 MiB, verified"
    yield against(case, ring, "SMPI", comparisons.smpi(), 1, "no slower, 1024 MiB", 1024)
    yield within("MoE dispatch and combine, 256 ranks, `--no-data`", MOE, 10, 1024)
    large = "run examples/all_reduce --set ranks=768 --set count=16777216 --no-data"
    yield within("All-reduce, 768 ranks, 64 MiB, `--no-data`", large, 5, 1024)
    yield within("`--help`", "--help", 0.15, math.inf)
    few, many = (command_cost(f"{REPEATS}{count}", repeats=1) for count in (1000, 10_000))
    times, more_mib = many.cpu_s / few.cpu_s, many.peak_mib - few.peak_mib
    beside = f"against 1,000: {times:.1f} times the time, {more_mib:+z.0f} MiB"
    yield Row("10,000 repeats, `--no-trace`", many, beside, "12 times, flat memory", times <= 12 and more_mib < 5)
    for case, arguments in (("`--full` matmul", f"{matmul(4096)} --no-data --full"), ("MoE run", MOE)):
        cost = plots_cost(arguments)
        yield Row(f"Plots of the {case}", cost, "", "2 Y", cost.cpu_y <= 2)


def main() -> int:
    for package in ("cannsim_perf", "hwmodels"):  # As an installer does.
        compileall.compile_dir(PAGE.parents[1] / package, quiet=1)
    missed = False
    lines = ["| Case | CPU time | Peak memory | Beside | Target |", "|---|---|---|---|---|"]
    print("\n".join(lines))
    for case, cost, beside, target, met in rows():
        missed |= met is False
        verdict = {True: "met", False: "**missed**", None: "not compared"}[met]
        time = f"{cost.cpu_y:.2f} Y, {cost.cpu_s:.1f} s"
        lines.append(f"| {case} | {time} | {cost.peak_mib:.0f} MiB | {beside} | {target}: {verdict} |")
        print(lines[-1], flush=True)
    table = r"(?s)(?<=<!-- measured -->\n).*(?=\n<!-- end -->)"
    PAGE.write_text(re.sub(table, "\n".join(lines), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
