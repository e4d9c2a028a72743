"""Rebuilds reports/dualdst.md and its plots.

python reports/build_dualdst.py
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

import cannsim_perf
from cannsim_perf import Comparison, Result
from cannsim_perf.study import pool
from hwmodels import load_chip
from hwmodels.bounds import is_rate
from hwmodels.figures import FIGURES

HERE = Path(__file__).parent
PLOTS = HERE / "dualdst"
NAMES = ("split_n", "split_m", "chained_ops", "asymmetric_scale", "max_gain", "long_chain", "link_chain", "mega")
PICTURED = ("max_gain", "mega")
# What a kernel pays whatever its cores do.
OVERHEADS = ("host.launch_us", "launch.task_gap_us", "launch.kernel_start_us", "aicpu.launch_us")
OVERHEADS_PER_TASK = ("aicpu.dispatch_ns", "aicpu.signal_ns", "aicpu.reply_ns", "aicpu.complete_ns")
TIMES: dict[str, Callable[[Result], float]] = {
    "FIX busy": lambda run: run.busy_us["FIX"],
    "kernel": lambda run: run.kernel_us,
    "end to end": lambda run: run.latency_us,
}

PAGE = """\
# Dual-dst on and off

Rebuild this page with `python reports/build_dualdst.py`. Every figure is simulated, on the 950PR. No
measurement of dual-dst against two single copies has been published, so none checks them. [Dual-dst against
global memory](accuracy.md#dual-dst-against-global-memory) has been measured.

Dual-dst saves {fix} of FIX time in these eight kernels, {kernel} of kernel time and {total} end to end.
A pair saves a fraction of a microsecond, and only the pairs on the critical path count.

![The gain in each kernel](dualdst/gains.png)

## Times

All in us, off and then on. Every run is verified against NumPy, and off and on give the same bits.

| Kernel | Pairs | FIX busy, all cores | Kernel | End to end |
|---|--:|--:|--:|--:|
{times}

## What bounds each

*Launch* is the host's call and the kernel's start, and *dispatch* the AICPU's hand-over of tasks to the
cores and back. Their shares are what end-to-end time loses when those figures are set to zero. The rest
is work on the cores. *Pairs that count* is the time saved over the FIX time that one pair saves.

| Kernel | Launch | Dispatch | Cores | Busiest pipe | Saved per pair, ns | Pairs that count | Bound by |
|---|--:|--:|--:|---|--:|--:|---|
{bounds}

Independent pairs run on different cores at once, so `max_gain` and `long_chain` gain one pair's worth.
In `link_chain` each product waits for the one before, so the savings add up, and so do the dispatches.
In `mega` the fp32 products take far longer than the copies, which hide behind the next product on all but
a core's last tile.

## When it pays

`cannsim-perf sweep sweeps/dualdst --metric kernel_us` maps the gain of independent pairs of 128 by 64 halves,
over K and the number of pairs.

![Kernel time saved, over K and the number of pairs](dualdst/sweep.png)

{sweep}

## Timelines

![max_gain](dualdst/max_gain.png)

![mega](dualdst/mega.png)

## What the figures lean on

The FIX times are the vendor's formula. Each single copy pays its own start; whether the hardware overlaps
back-to-back starts is not known. Each range below spans the gains when the chip's assumed figures are halved
or doubled: one at a time, and all together towards a faster and a slower chip.

| Kernel | Kernel time saved | Range | End to end | Range | Moves it most |
|---|--:|--:|--:|--:|---|
{ranges}

These are the assumed figures:

| Figure | Value | Source |
|---|--:|---|
{assumed}
"""

SWEEP = """\
- **It pays in short kernels with a short K.** With at most one pair on each of the {cores} cores it saves
  {one_wave_ns} ns whatever K is: {short} of the kernel up to K = 128, and {long} at 1024.
- **More pairs do not multiply the saving.** With several on a core it saves {many_ns} ns, since most copies
  hide behind the loads and stores of other tiles. The best point is {best},
  where the copies are on the critical path for {best_fix_us:.1f} us less, and the stores take up part of that.
- **It hardly pays with a long K and many pairs.** The least gain is {worst}.
- It pays once for each pair only where each product waits for the one before, as in `link_chain`.\
"""


def gain(comparison: Comparison, which: str) -> float:
    off, on = map(TIMES[which], comparison.runs)
    return 1 - on / off


def span(comparisons: dict[str, Comparison], which: str) -> str:
    gains = sorted(gain(each, which) for each in comparisons.values())
    return " to ".join(dict.fromkeys(f"{each:.1%}" for each in (gains[0], gains[-1])))


def times_row(name: str, comparison: Comparison) -> str:
    off, on = comparison.runs
    cells = [f"{time(off):.3f}, {time(on):.3f} ({-gain(comparison, which):+.1%})" for which, time in TIMES.items()]
    return f"| `{name}` | {on.counters['dual_dst_pairs']} | {' | '.join(cells)} |"


def share_of(name: str, run: Result, figures: tuple[str, ...]) -> float:
    without = cannsim_perf.run(f"dualdst/{name}", {f"chip.{key}": 0 for key in figures}, data=False)
    return 1 - without.latency_us / run.latency_us


def bounds_row(name: str, comparison: Comparison) -> str:
    off, on = comparison.runs
    shares = {"launch": share_of(name, on, OVERHEADS), "dispatch": share_of(name, on, OVERHEADS_PER_TASK)}
    pipe = next(each for each in on.resources if each.name in on.busy_us)
    shares["the cube" if pipe.name == "M" else "work on the cores"] = 1 - sum(shares.values())
    per_pair_us = (off.busy_us["FIX"] - on.busy_us["FIX"]) / on.counters["dual_dst_pairs"]
    cells = [
        *(f"{share:.0%}" for share in shares.values()),
        f"{pipe.name}, {pipe.utilisation:.0%}",
        f"{per_pair_us * 1e3:.0f}",
        f"{(off.latency_us - on.latency_us) / per_pair_us:.1f}",
        max(shares, key=shares.__getitem__),
    ]
    return f"| `{name}` | {' | '.join(cells)} |"


def variations(keys: list[str]) -> dict[str, dict[str, float]]:
    chip = load_chip("950PR")

    def slower(key: str, factor: float) -> dict[str, float]:
        return {f"chip.{key}": min(chip[key] * (1 / factor if is_rate(key) else factor), FIGURES[key].most)}

    found = {f"{key} {factor}": slower(key, factor) for key in keys if chip[key] for factor in (0.5, 2)}
    return found | {
        f"all {factor}": {k: v for key in keys for k, v in slower(key, factor).items()} for factor in (0.5, 2)
    }


def gains_with(job: tuple[str, dict[str, float]]) -> tuple[float, float]:
    comparison = cannsim_perf.compare(f"dualdst/{job[0]}", job[1], data=False, trace=False)
    return gain(comparison, "kernel"), gain(comparison, "end to end")


def ranges_row(name: str, comparison: Comparison) -> str:
    varied = variations(comparison.runs[1].assumed_figures)
    gains = dict(
        zip(varied, pool.run_all(gains_with, [(name, each) for each in varied.values()], None, name), strict=True)
    )
    cells, own = [], [gain(comparison, which) for which in ("kernel", "end to end")]
    for at, value in enumerate(own):
        found = [value, *(each[at] for each in gains.values())]
        cells += [f"{value:.1%}", f"{min(found):.1%} to {max(found):.1%}"]
    most = max((each for each in gains if not each.startswith("all ")), key=lambda each: abs(gains[each][0] - own[0]))
    return f"| `{name}` | {' | '.join(cells)} | `{most.split()[0]}` |"


def sweep_findings() -> str:
    with tempfile.TemporaryDirectory() as folder:
        sweep = cannsim_perf.sweep("sweeps/dualdst", metric="kernel_us", out=folder, progress=True)
        if not all(row["verified"] for row in sweep.rows):
            raise SystemExit("sweeps/dualdst is wrong, so the report stays as it was")
        shutil.copy(Path(folder, "gain.png"), PLOTS / "sweep.png")
    points = {(off["k"], off["pairs"]): (off, on) for off, on in zip(sweep.rows[::2], sweep.rows[1::2], strict=True)}
    saved_ns = {at: 1e3 * (off["kernel_us"] - on["kernel_us"]) for at, (off, on) in points.items()}
    gains = {at: saved_ns[at] / 1e3 / off["kernel_us"] for at, (off, _) in points.items()}
    cores, best, worst = (
        load_chip("950PR")["cores.count"],
        max(gains, key=gains.__getitem__),
        min(gains, key=gains.__getitem__),
    )

    def extent(values: dict[tuple[int, int], float], within: Callable[[int, int], bool], form: str) -> str:
        own = sorted(value for at, value in values.items() if within(*at))
        return " to ".join(dict.fromkeys(format(each, form) for each in (own[0], own[-1])))

    at_best = cannsim_perf.compare("sweeps/dualdst", {"k": best[0], "pairs": best[1]}, data=False).runs
    off_us, on_us = (sum(each.time_us for each in run.critical_path if each.cause == "FIX") for run in at_best)
    return SWEEP.format(
        cores=cores,
        one_wave_ns=extent(saved_ns, lambda _, pairs: pairs <= cores, ".0f"),
        short=extent(gains, lambda k, pairs: pairs <= cores and k <= 128, ".1%"),
        long=extent(gains, lambda k, pairs: pairs <= cores and k >= 1024, ".1%"),
        many_ns=extent(saved_ns, lambda _, pairs: pairs > cores, ".0f"),
        best=f"K = {best[0]} with {best[1]} pairs, at {gains[best]:.1%}",
        best_fix_us=off_us - on_us,
        worst=f"{gains[worst]:.1%}, at K = {worst[0]} with {worst[1]} pairs",
    )


def plot_gains(comparisons: dict[str, Comparison]) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, which in zip(figure.subplots(1, len(TIMES), sharey=True), TIMES, strict=True):
        bars = axes.barh(list(comparisons), [100 * gain(each, which) for each in comparisons.values()])
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
        axes.set(xlabel=f"{which} time saved (%)", ylim=(len(comparisons) - 0.4, -0.6))
        axes.margins(x=0.18)
    figure.savefig(PLOTS / "gains.png", dpi=100)


def main() -> None:
    PLOTS.mkdir(exist_ok=True)
    comparisons = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            comparison = cannsim_perf.compare(f"dualdst/{name}", out=folder if name in PICTURED else None)
            if not (comparison.outputs_identical and all(run.verified for run in comparison.runs)):
                raise SystemExit(f"dualdst/{name} is wrong, so the report stays as it was")
            if name in PICTURED:
                shutil.copy(Path(folder, "timeline.png"), PLOTS / f"{name}.png")
        comparisons[name] = comparison
    plot_gains(comparisons)
    used = {key for each in comparisons.values() for run in each.runs for key in run.assumed_figures}
    figures = load_chip("950PR").figures
    page = PAGE.format(
        fix=span(comparisons, "FIX busy"),
        kernel=span(comparisons, "kernel"),
        total=span(comparisons, "end to end"),
        times="\n".join(times_row(*each) for each in comparisons.items()),
        bounds="\n".join(bounds_row(*each) for each in comparisons.items()),
        sweep=sweep_findings(),
        ranges="\n".join(ranges_row(*each) for each in comparisons.items()),
        assumed="\n".join(f"| `{k}` | {f.value:.5g} {f.unit} | {f.source} |" for k, f in figures.items() if k in used),
    )
    (HERE / "dualdst.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
