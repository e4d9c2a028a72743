"""Everyone sends to everyone at once. One-shot sends whole inputs, and each member reduces them all itself."""

from cannsim_perf.comm.algorithms.pattern import ALL_TO_ALL, BY_PIECES, Algorithm, Pattern


def _all_gather(members: int) -> Pattern:
    return [[(a, (a + ahead) % members, (a,)) for a in range(members) for ahead in range(1, members)]]


TWO_SHOT = Algorithm("mesh", _all_gather, BY_PIECES | ALL_TO_ALL)
ONE_SHOT = Algorithm("mesh_one_shot", _all_gather, frozenset({"all_reduce"}))
