"""How far predictions are from measurements."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_BANDS_US = {"below 20 us": (0, 20), "20 to 200 us": (20, 200), "above 200 us": (200, np.inf)}


class Point(NamedTuple):
    group: str
    measured_us: float
    predicted_us: float

    @property
    def error_percent(self) -> float:
        return 100 * (self.predicted_us / self.measured_us - 1)


class Score(NamedTuple):
    """Of the absolute errors. `bias_percent` is the median of the signed ones: above zero, we are too slow."""

    group: str
    rows: int
    median_percent: float
    p90_percent: float
    worst_percent: float
    bias_percent: float


def score(group: str, points: Iterable[Point]) -> Score:
    errors = np.array([each.error_percent for each in points])
    figures = (*np.percentile(np.abs(errors), (50, 90, 100)), np.median(errors))
    return Score(group, len(errors), *(round(float(each), 2) for each in figures))


def scores(points: Sequence[Point]) -> list[Score]:
    """All rows, then by group, then by their measured time. A part that is the whole is left out."""
    parts = {group: [each for each in points if each.group == group] for group in sorted({p.group for p in points})}
    parts |= {name: [p for p in points if low <= p.measured_us < high] for name, (low, high) in _BANDS_US.items()}
    some = [score(name, own) for name, own in parts.items() if 0 < len(own) < len(points)]
    return [score("all", points), *some] if points else []
