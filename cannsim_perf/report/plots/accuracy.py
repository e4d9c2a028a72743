"""Predicted against measured time, and the error against the time."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from cannsim_perf.report.plots.figures import COLOURS, drawing, shortened

_MOST_GROUPS = 18
_BAND, _REACH_PERCENT = 0.1, 100


@drawing()
def plot_accuracy(points: Sequence[tuple[str, float, float]], title: str) -> Figure:
    """A point is its group, and its measured and predicted microseconds."""
    named = sorted(name for name, _ in Counter(group for group, _, _ in points).most_common(_MOST_GROUPS - 1))
    groups: dict[str, list[tuple[float, float]]] = {name: [] for name in named}
    for group, measured_us, predicted_us in points:
        groups.setdefault(group if group in named else "others", []).append((measured_us, predicted_us))
    times_us = [each for _, *both in points for each in both]
    ends = np.array([min(times_us) / 1.5, max(times_us) * 1.5])
    figure = Figure(figsize=(12.5, 5), layout="constrained")
    figure.suptitle(title)
    against, errors = figure.subplots(1, 2, width_ratios=(1, 1.25))
    against.plot(ends, ends, color="grey", linewidth=0.8)
    errors.axhline(0, color="grey", linewidth=0.8)
    errors.axhspan(-100 * _BAND, 100 * _BAND, color="#e8e8e8", label=f"within {_BAND:.0%}")
    for (name, own), (marker, colour) in zip(groups.items(), itertools.product("os^", COLOURS), strict=False):
        measured, predicted = np.array(own).T
        style = {"color": colour, "marker": marker, "markersize": 3.5, "linestyle": "", "alpha": 0.75}
        against.plot(measured, predicted, **style)
        error_percent = np.minimum(100 * (predicted / measured - 1), _REACH_PERCENT)
        errors.plot(measured, error_percent, label=f"{shortened(name)} ({len(own)})", **style)
    against.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured (us)", ylabel="predicted (us)")
    cut = any(predicted > (1 + _REACH_PERCENT / 100) * measured for _, measured, predicted in points)
    errors.set(xscale="log", xlim=ends, xlabel="measured (us)", ylabel="error (%)" + f", cut at {_REACH_PERCENT}" * cut)
    for axis in (against.xaxis, against.yaxis, errors.xaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ends[1] < 300 * ends[0] else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
        axis.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=9, markerscale=1.6)
    return figure
