"""Progressive filling in arrays, for transfers that each cross hundreds of resources."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Loads(NamedTuple):
    resources: NDArray[np.intp]
    weights: NDArray[np.float64]


def fair_rates(loads: Sequence[Loads], caps: Sequence[float], capacities: Sequence[float]) -> list[float]:
    """All rates rise together, and each stops at its cap or at a full resource."""
    room, limits = np.array(capacities), np.array(caps)
    weights = np.zeros((len(loads), len(room)))
    for row, own in zip(weights, loads, strict=True):
        row[own.resources] = own.weights
    demand, rates, rising = weights.sum(0), np.zeros(len(loads)), np.ones(len(loads), bool)
    while rising.any():
        levels = np.divide(room, demand, out=np.full(len(room), np.inf), where=demand > 1e-9)
        level = levels.min()
        stopping = rising & (limits <= level)
        if not stopping.any():
            full = levels <= level * (1 + 1e-12)
            stopping = rising & weights[:, full].any(1)
            demand[full] = 0
        rates[stopping] = np.minimum(limits[stopping], level)
        rows = weights[stopping]
        demand -= rows.sum(0)
        room -= rates[stopping] @ rows
        rising &= ~stopping
    return [float(rate) for rate in rates]
