"""Each member passes on to the next what it has just received. A double ring runs one in each direction."""

from cannsim_perf.comm.algorithms.pattern import Algorithm, Pattern


def _all_gather(members: int) -> Pattern:
    return [[(a, (a + 1) % members, ((a - turn) % members,)) for a in range(members)] for turn in range(members - 1)]


RING = Algorithm("ring", _all_gather)
DOUBLE_RING = Algorithm("double_ring", _all_gather, both_ways=True)
