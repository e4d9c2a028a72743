"""Samples how many bytes some resources have carried so far, at most a fixed number of times however long the run."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hwmodels.sharing import Bandwidth

_MOST_SAMPLES = 400
_FIRST_INTERVAL_PS = 20_000


class Meter:
    """`watched` gives the resources that exist by now. Those under one name are added up."""

    def __init__(self, watched: Callable[[], Mapping[str, Sequence["Bandwidth"]]] | None = None) -> None:
        self.due_ps = 0 if watched else math.inf
        self.samples: list[tuple[int, dict[str, float]]] = []
        self.watched = watched or dict
        self._interval_ps = _FIRST_INTERVAL_PS

    def sample(self, now_ps: int) -> None:
        if len(self.samples) >= _MOST_SAMPLES:
            self._interval_ps = max(2 * self._interval_ps, 2 * (now_ps - self.samples[0][0]) // _MOST_SAMPLES)
            kept = self.samples[:1]
            for each in self.samples[1:]:
                if each[0] >= kept[-1][0] + self._interval_ps:
                    kept.append(each)
            self.samples = kept
        self.samples.append((now_ps, self.read(now_ps)))
        self.due_ps = now_ps + self._interval_ps

    def read(self, now_ps: int) -> dict[str, float]:
        return {name: sum(each.carried_bytes(now_ps) for each in own) for name, own in self.watched().items()}
