"""The nonuniform hierarchical ring: a binomial tree from every member at once, for any number of members."""

from cannsim_perf.comm.algorithms.pattern import Algorithm, Pattern


def _all_gather(members: int) -> Pattern:
    strides = (1 << shift for shift in reversed(range((members - 1).bit_length())))
    return [
        [
            (a, (a + stride) % members, [(a - back) % members for back in range(0, members - stride, 2 * stride)])
            for a in range(members)
        ]
        for stride in strides
    ]


NHR = Algorithm("nhr", _all_gather)
