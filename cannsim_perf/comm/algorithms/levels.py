"""Composes algorithms over levels: inside a server, between servers, and between super nodes."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cannsim_perf.comm.algorithms.pattern import Algorithm, Pattern, mirrored


class Composition(NamedTuple):
    """An algorithm and a size for each level, innermost first. `order` lists the members by their devices."""

    algorithms: tuple[Algorithm, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def name(self) -> str:
        return " + ".join(each.name for each in self.algorithms)

    def all_gather(self, inside_first: bool, mirror: bool = False) -> Pattern:
        """On each level, those who differ only there exchange all that they hold by then."""
        order, held = self.order, [[member] for member in self.order]
        pattern: Pattern = []
        for level in range(len(self.sizes))[:: 1 if inside_first else -1]:
            algorithm, size, step = self.algorithms[level], self.sizes[level], math.prod(self.sizes[:level])
            own = (
                mirrored(algorithm.all_gather(size), size)
                if mirror and algorithm.both_ways
                else algorithm.all_gather(size)
            )
            lines = [
                list(range(first, first + size * step, step)) for first in range(len(held)) if first // step % size == 0
            ]
            for sends in own:
                pattern.append(
                    [
                        (order[line[a]], order[line[b]], held[line[pieces[0]]])
                        if len(pieces) == 1
                        else (order[line[a]], order[line[b]], [p for each in pieces for p in held[line[each]]])
                        for line in lines
                        for a, b, pieces in sends
                    ]
                )
            for line in lines:
                together = [piece for place in line for piece in held[place]]
                for place in line:
                    held[place] = together
        return pattern

    def holders(self) -> list[int]:
        """The members among whom a buffer is divided, where the collective leaves that open."""
        places = list(range(len(self.order)))
        for level, (algorithm, size) in enumerate(zip(self.algorithms, self.sizes, strict=True)):
            step = math.prod(self.sizes[:level])
            places = [place for place in places if place // step % size < algorithm.holders(size)]
        return sorted(self.order[place] for place in places)


def level_sizes(devices: Sequence[int], tiers: Sequence[int]) -> tuple[int, ...] | None:
    """How many members each level joins, or None if the servers or super nodes hold unequal numbers."""
    sizes, groups = [], list(devices)
    for span, below in zip(tiers, (1, *tiers), strict=False):
        counts = Counter(group // (span // below) for group in groups)
        if len(set(counts.values())) > 1:
            return None
        sizes.append(len(groups) // len(counts))
        groups = list(counts)
    return tuple(sizes)
