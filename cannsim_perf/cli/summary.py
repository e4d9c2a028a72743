"""The short summary that `run` and `compare` print."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from cannsim_perf.cli.terminal import line, table
from cannsim_perf.result import Comparison, Result, variant_name

_MOST_STEPS = 12
_MOST_REASONS = 4


def show(outcome: Result | Comparison) -> None:
    if isinstance(outcome, Result):
        _show_run(outcome)
    else:
        _show_comparison(outcome)
    _show_files(outcome.files)


def _verdict(result: Result) -> str:
    return {True: "yes", False: "NO", None: "not checked"}[result.verified]


def _busiest(result: Result) -> str:
    return f"{result.resources[0].name}, {result.resources[0].utilisation:.0%}" if result.resources else "none"


def _remarks(result: Result) -> list[str]:
    reasons: Counter[str] = Counter()
    for pair in result.dual_dst:
        if not pair.fused and pair.reason != "dual_dst is off":
            reasons[f"{' and '.join(dict.fromkeys(pair.lines))}: {pair.reason}"] += pair.count
    unfused = [f"not fused ({count}): {reason}" for reason, count in reasons.most_common(_MOST_REASONS)]
    calls = dict.fromkeys(
        f"{each.name}: {each.algorithm} in {each.mode} mode, {each.steps} steps"
        + (f" (not {each.fallback})" if each.fallback else "")
        for each in result.collectives
    )
    return (
        list(calls)[:_MOST_STEPS]
        + [f"{each.name}: {each.verdict}" for each in result.moe[:_MOST_STEPS]]
        + unfused
        + [f"folded: {count:,} {what}; --full simulates each" for what, count in result.folded.items()]
        + [f"note: {each}" for each in result.notes]
        + [f"warning: {each}" for each in result.warnings]
    )


def _show_run(result: Result) -> None:
    line(f"{result.name} on {result.chip}" + (f", {result.ranks} ranks" if result.ranks > 1 else ""), bold=True)
    rows = [
        ("latency", f"{result.latency_us:,.3f} us"),
        ("kernels", f"{result.kernel_us:,.3f} us"),
        ("verified", _verdict(result)),
        ("busiest", _busiest(result)),
    ]
    if result.dual_dst:
        rows.append(("dual-dst pairs", f"{result.counters['dual_dst_pairs']:,}"))
    rows.append(("assumed figures", f"{len(result.assumed_figures)}, listed in result.json"))
    table(None, rows, "ll")
    # For each step, its slowest rank.
    slowest = {step.name: step for step in sorted(result.steps, key=lambda step: step.duration_us * step.count)}
    steps = [slowest[name] for name in dict.fromkeys(step.name for step in result.steps)]
    if len(steps) > 1:
        line()
        table(
            ("step", "slowest rank, stream" if result.ranks > 1 else "stream", "count", "start us", "duration us"),
            [
                (
                    s.name,
                    f"{s.rank}, " * (result.ranks > 1) + s.stream,
                    str(s.count),
                    f"{s.start_us:,.3f}",
                    f"{s.duration_us:,.3f}",
                )
                for s in steps[:_MOST_STEPS]
            ],
            "llrrr",
        )
        if len(steps) > _MOST_STEPS:
            line(f"... and {len(steps) - _MOST_STEPS} more in result.json")
    for remark in _remarks(result):
        line(remark)


def _show_comparison(comparison: Comparison) -> None:
    runs = comparison.runs
    chips = {run.chip for run in runs}
    line(runs[0].name + (f" on {runs[0].chip}" if len(chips) == 1 else ""), bold=True)

    def timed(name: str, time_us: Callable[[Result], float]) -> list[str]:
        first = time_us(runs[0])
        changes = [f" ({time_us(run) / first - 1:+.1%})" if first and run is not runs[0] else "" for run in runs]
        return [name, *(f"{time_us(run):,.4f}{change}" for run, change in zip(runs, changes, strict=True))]

    rows = [
        timed("end to end, us", lambda run: run.latency_us),
        *[
            timed("kernels, us", lambda run: run.kernel_us),
            timed("FIX busy, us", lambda run: run.busy_us["FIX"]),
            ["dual-dst pairs", *(f"{run.counters['dual_dst_pairs']:,}" for run in runs)],
        ]
        * any(run.kernel_us for run in runs),
        *[["link bytes", *(f"{run.counters['link_bytes']:,}" for run in runs)]]
        * any(run.counters["link_bytes"] for run in runs),
        ["verified", *map(_verdict, runs)],
        ["busiest", *map(_busiest, runs)],
    ]
    table(["", *(variant_name(comparison.key, run) for run in runs)], rows, "l" + "r" * len(runs))
    if comparison.outputs_identical is not None:
        line("The outputs are bit-identical." if comparison.outputs_identical else "The outputs are not bit-identical.")
    remarks = [_remarks(run) for run in runs]
    for remark in dict.fromkeys(remark for own in remarks for remark in own):
        whose = [variant_name(comparison.key, run) for run, own in zip(runs, remarks, strict=True) if remark in own]
        line(remark if len(whose) == len(runs) else f"with {', '.join(whose)}: {remark}")


def _show_files(files: list[Path]) -> None:
    if files:
        folder = files[0].parent
        names = [path.relative_to(folder).parts for path in files]
        shown = dict.fromkeys(parts[0] + ("/" if len(parts) > 1 else "") for parts in names)
        folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
        line(f"Wrote {folder}/: {', '.join(shown)}")
