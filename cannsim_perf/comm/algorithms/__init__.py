"""The algorithms, one file each.

An algorithm says only how to all-gather: in each round, who sends which members' pieces to whom. A
reduce-scatter is that run backwards with reductions, a gather is the part of it that the root needs, and a
scatter is a gather backwards. Every other collective is made of those.
"""

from cannsim_perf.comm.algorithms import mesh, nhr, pairwise, rhd, ring
from cannsim_perf.comm.algorithms.pattern import Algorithm

ALGORITHMS: dict[str, Algorithm] = {
    each.name: each
    for each in (mesh.TWO_SHOT, mesh.ONE_SHOT, ring.RING, ring.DOUBLE_RING, rhd.RHD, nhr.NHR, pairwise.PAIRWISE)
}
