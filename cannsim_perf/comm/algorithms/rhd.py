"""Recursive halving and doubling. Members beyond a power of two act through a partner, first and last."""

from cannsim_perf.comm.algorithms.pattern import Algorithm, Pattern


def _core(members: int) -> int:
    return 1 << (members.bit_length() - 1)


def _all_gather(members: int) -> Pattern:
    core = _core(members)
    extras = range(core, members)
    held = [list(range(member, members, core)) for member in range(core)]
    pattern: Pattern = [[(extra, extra - core, (extra,)) for extra in extras]]
    # The farthest partner comes first, so that the largest exchange is between neighbours.
    for stride in (core >> shift for shift in range(1, core.bit_length())):
        pattern.append([(a, a ^ stride, held[a]) for a in range(core)])
        held = [held[a] + held[a ^ stride] for a in range(core)]
    return [*pattern, [(extra - core, extra, [p for p in range(members) if p != extra]) for extra in extras]]


RHD = Algorithm("rhd", _all_gather, holders=_core)
