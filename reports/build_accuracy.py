"""Rebuilds reports/accuracy.md, its plots and the README's headline errors. It takes about 25 minutes on two cores.

python reports/build_accuracy.py MEASUREMENTS [--refit]

With --refit, it also writes the fitted figures into the shipped chips.
"""

import argparse
import os
import re
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from accuracy_data import load
from accuracy_fits import FITS, Checked, check_all

from cannsim_perf.report.plots.accuracy import plot_accuracy
from cannsim_perf.report.plots.figures import save
from cannsim_perf.study.accuracy.scores import Point, score, scores
from hwmodels import load_chip
from hwmodels.bounds import BOUNDS

HERE = Path(__file__).parent


class Goal(NamedTuple):
    """Median and 90th percentile, in percent."""

    simple: tuple[float, float]
    simple_model: str
    target: tuple[float, float]


GOALS = {
    "matmul": Goal((12.8, 40.4), "roofline", (7, 25)),
    "vector": Goal((15.2, 48.3), "a roofline for each chip and operator", (10, 35)),
    "collectives": Goal((28.7, 77.4), "ring alpha-beta", (8, 25)),
}
MOE_PERCENT, DURATION_PERCENT, GAIN_POINTS, LARGE_GAIN_PERCENT = 20, 15, 10, 4


def point(each: Checked) -> Point:
    row = each.measured
    return Point(f"{row.chip} {row.cells['op']}", row.duration_us, each.predicted_us)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def headline(name: str, rows: list[Checked]) -> str:
    whole, goal = score(name, map(point, rows)), GOALS[name]
    return line(
        f"`{name}.csv`",
        whole.rows,
        f"{whole.median_percent:.1f}% / {whole.p90_percent:.1f}%",
        "{}% / {}%, {}".format(*goal.simple, goal.simple_model),
        f"{goal.target[0]}%: {verdict(whole.median_percent <= goal.target[0])}",
        f"{goal.target[1]}%: {verdict(whole.p90_percent <= goal.target[1])}",
    )


def cause(each: Checked) -> str:
    """The likely reason for a large error. These labels explain rows, and play no part in predicting them."""
    row, cells = each.measured, each.measured.cells
    if row.table == "matmul":
        if 8 < row.duration_us < 11.5:
            return "the host's launch gap, which comes and goes"
        if int(cells["k"]) >= 8192 and int(cells["n"]) <= 2048:
            return "a long K with few tiles, which CANN splits less well than we do"
        if int(cells["m"]) in (256, 512) and int(cells["k"]) * int(cells["n"]) > 8 << 20:
            return "cores that wait for the same miss"
    elif row.table == "vector":
        if cells["dtype"] == "int64" and row.chip == "910B2":
            return "the 910B has no 64-bit vector instructions, and we time it as if it had"
        if cells["op"] == "softmax" and cells["with"] not in ("dim=-1", f"dim={cells['shapes'].count('x')}"):
            return "CANN tiles a softmax on an inner axis in another way"
        if int(cells["shapes"].split(";")[0].rpartition("x")[2]) < 64:
            return "rows of a few elements, which CANN moves in another way"
    elif (cells["op"], cells["ranks"]) == ("all_gather", "16") and 8 << 20 < int(cells["bytes"]) < 32 << 20:
        return "HCCL stays in AIV mode beyond the limit in its source"
    elif cells["ranks"] == "32":
        return "two nodes, where HCCL has kernels of its own and pipelines its levels"
    elif row.duration_us > 90 and int(cells["bytes"]) < 48 << 20:
        return "just above the fallback, where the AICPU's expansion sets the time"
    elif row.duration_us < 16:
        return "scatter: neighbouring sizes differ as much"
    return "not known"


def section(name: str, rows: list[Checked]) -> str:
    points = [point(each) for each in rows]
    whole = score(name, points)
    title = f"{name}.csv, held out: median error {whole.median_percent:.1f}%, 90th percentile {whole.p90_percent:.1f}%"
    save(plot_accuracy(points, title), HERE / "accuracy" / f"{name}.png")
    lines = [f"## {name.capitalize()}", "", f"![Predicted against measured](accuracy/{name}.png)", ""]
    lines += ["| Rows | Count | Median | 90th percentile | Bias |", "|---|--:|--:|--:|--:|"]
    for each in scores(points)[1:]:
        lines.append(
            line(*each[:2], f"{each.median_percent:.1f}%", f"{each.p90_percent:.1f}%", f"{each.bias_percent:+.1f}%")
        )
    by_cause: dict[str, list[Checked]] = {}
    limit = GOALS[name].target[1]
    for row in sorted(rows, key=lambda each: -abs(point(each).error_percent)):
        if abs(point(row).error_percent) > limit:
            by_cause.setdefault(cause(row), []).append(row)
    lines += ["", f"| Likely cause of an error above {limit}% | Rows | The worst | Measured, us | Predicted, us |"]
    lines.append("|---|--:|---|--:|--:|")
    for reason, (worst, *others) in by_cause.items():
        cells = worst.measured.cells
        sizes = [f"{key}={cells[key]}" for key in ("m", "k", "n", "ranks", "bytes") if key in cells]
        what = [point(worst).group, *sizes, *(cells.get(key, "") for key in ("shapes", "dtype", "with"))]
        times = f"{worst.measured.duration_us:g}", f"{worst.predicted_us:.1f}"
        lines.append(line(reason[0].upper() + reason[1:], 1 + len(others), " ".join(filter(None, what)), *times))
    return "\n".join(lines)


def both(each: Checked) -> str:
    return f"{each.measured.duration_us:g}, {each.predicted_us:.1f} ({point(each).error_percent:+.0f}%)"


def moe_row(each: Checked) -> str:
    met = abs(point(each).error_percent) <= MOE_PERCENT
    return line(each.measured.chip, *each.measured.cells.values(), both(each), verdict(met))


def dual_dst_rows(rows: list[Checked]) -> list[str]:
    pairs: dict[str, list[Checked]] = {}
    for each in sorted(rows, key=lambda each: dict(each.measured.case.settings)["dual"]):
        pairs.setdefault("{op}, {m} x {k} x {n}".format(**each.measured.cells), []).append(each)
    lines = []
    for name, (through_gm, dual) in pairs.items():
        real = 100 * (1 - dual.measured.duration_us / through_gm.measured.duration_us)
        ours = 100 * (1 - dual.predicted_us / through_gm.predicted_us)
        met = abs(ours - real) <= GAIN_POINTS and (dual.measured.table == "small" or 0 < ours < LARGE_GAIN_PERCENT)
        met &= all(abs(point(each).error_percent) <= DURATION_PERCENT for each in (through_gm, dual))
        lines.append(line(name, both(through_gm), both(dual), f"{real:.1f}%, {ours:.1f}%", verdict(met)))
    return lines


def figure_rows() -> list[str]:
    lines = []
    for table, name, keys, _ in FITS:
        figures = load_chip(name).figures
        for key in keys.split():
            value, (low, high) = figures[key], BOUNDS[key]
            note = ", at its bound" * (value.value in (low, high)) if value.status == "fitted" else ", undetermined"
            lines.append(line(name, table, f"`{key}`", f"{value.value:.4g}{note}", f"{low:g} to {high:g}"))
    return lines


def write(checked: list[Checked]) -> None:
    (HERE / "accuracy").mkdir(exist_ok=True)
    of = {name: [each for each in checked if each.measured.table == name] for name in (*GOALS, "moe", "fused", "small")}
    page = (HERE / "accuracy" / "template.md").read_text(encoding="utf-8")
    page = page.format(
        headline="\n".join(headline(name, of[name]) for name in GOALS),
        sections="\n\n".join(section(name, of[name]) for name in GOALS),
        moe="\n".join(map(moe_row, of["moe"])),
        dual_dst="\n".join(dual_dst_rows(of["fused"] + of["small"])),
        figures="\n".join(figure_rows()),
    )
    (HERE / "accuracy.md").write_text(page, encoding="utf-8")
    wholes = (score(name, map(point, of[name])) for name in GOALS)
    errors = ", ".join(f"{each.group} {each.median_percent:.1f}% ({each.p90_percent:.0f}%)" for each in wholes)
    readme = HERE.parent / "README.md"
    readme.write_text(re.sub(r"matmul [\d.]+% \(.*%\)", errors, readme.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="The folder of the five CSV files.")
    parser.add_argument("--refit", action="store_true")
    arguments = parser.parse_args()
    write(check_all(load(arguments.measurements), arguments.refit))
