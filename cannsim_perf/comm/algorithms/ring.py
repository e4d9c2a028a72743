"""Each member passes on to the next what it has just received. A double ring runs one in each direction."""

from cannsim_perf.comm.algorithms.pattern import Algorithm, Pattern


def _all_gather(members: int) -> Pattern:
    ahead, pieces = [*range(1, members), 0], [(each,) for each in range(members)] * 2
    return [list(zip(range(members), ahead, pieces[members - turn :], strict=False)) for turn in range(members - 1)]


RING = Algorithm("ring", _all_gather)
DOUBLE_RING = Algorithm("double_ring", _all_gather, both_ways=True)
