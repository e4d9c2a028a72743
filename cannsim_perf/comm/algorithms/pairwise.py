"""For all-to-all: in round k, each member sends to the one k ahead, and receives from the one k behind."""

from cannsim_perf.comm.algorithms.pattern import ALL_TO_ALL, Algorithm, Pattern


def _pairs(members: int) -> Pattern:
    return [[(a, (a + ahead) % members, (a,)) for a in range(members)] for ahead in range(1, members)]


PAIRWISE = Algorithm("pairwise", _pairs, ALL_TO_ALL)
