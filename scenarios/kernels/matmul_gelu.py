"""c = gelu(a @ b.T) on the 950, scheduled by hand. Each vector core takes half the rows of every tile."""

import numpy as np

from cannsim_perf import ascendc as ac

TILE_M, TILE_N, L1_K, L0_K = 128, 256, 256, 64
HALF = TILE_M // 2
READY, FREE = 0, 2  # Cross-core flags, one of each for both UB buffers.


@ac.kernel("mix")
def matmul_gelu(
    a: ac.Ptr[ac.fp16], b: ac.Ptr[ac.fp16], c: ac.Ptr[ac.fp32], m: ac.int32, k: ac.int32, n: ac.int32, dual: ac.int32
):
    if m % TILE_M or n % TILE_N or k % L1_K:
        raise ValueError(f"m, n and k must be multiples of {TILE_M}, {TILE_N} and {L1_K}")
    corners = [(row, column) for row in range(0, m, TILE_M) for column in range(0, n, TILE_N)]
    mine = corners[ac.block_idx() :: ac.block_num()]
    halves = ac.alloc("UB", (2, HALF, TILE_N), ac.fp32)  # Allocated by all three, so they agree on its address.
    if ac.is_aic():
        multiply(a.view(m, k), b.view(n, k), halves, mine, dual)
    else:
        activate(c.view(m, n), halves, mine)


def multiply(a, b, halves, corners, dual):
    a_l1, b_l1 = ac.alloc("L1", (2, TILE_M, L1_K), ac.fp16), ac.alloc("L1", (2, TILE_N, L1_K), ac.fp16)
    a_l0, b_l0 = ac.alloc("L0A", (2, TILE_M, L0_K), ac.fp16), ac.alloc("L0B", (2, TILE_N, L0_K), ac.fp16)
    product = ac.alloc("L0C", (2, TILE_M, TILE_N), ac.fp32)
    for slot in range(2):
        ac.set_flag("MTE1", "MTE2", slot)
        ac.set_flag("M", "MTE1", slot)

    l1 = l0 = 0
    for turn, (row, column) in enumerate(corners):
        slot = turn % 2
        for outer in range(0, a.shape[1], L1_K):
            ac.wait_flag("MTE1", "MTE2", l1)
            ac.copy(a_l1[l1], a[row : row + TILE_M, outer : outer + L1_K])
            ac.copy(b_l1[l1], b[column : column + TILE_N, outer : outer + L1_K])
            ac.set_flag("MTE2", "MTE1", l1)
            ac.wait_flag("MTE2", "MTE1", l1)
            for inner in range(0, L1_K, L0_K):
                ac.wait_flag("M", "MTE1", l0)
                ac.copy(a_l0[l0], a_l1[l1, :, inner : inner + L0_K])
                ac.copy(b_l0[l0], b_l1[l1, :, inner : inner + L0_K])
                ac.set_flag("MTE1", "M", l0)
                ac.wait_flag("MTE1", "M", l0)
                ac.mmad(product[slot], a_l0[l0], b_l0[l0].T, accumulate=outer + inner > 0, unit_flag=True)
                ac.set_flag("M", "MTE1", l0)
                l0 ^= 1
            ac.set_flag("MTE1", "MTE2", l1)
            l1 ^= 1

        ac.cross_core_wait_flag(FREE + slot, "FIX")
        if dual:
            ac.fixpipe(halves[slot], product[slot], dual_dst="M", unit_flag=True)
        else:
            ac.fixpipe(halves[slot], product[slot, :HALF], sub_block=0, unit_flag=True)
            ac.fixpipe(halves[slot], product[slot, HALF:], sub_block=1, unit_flag=True)
        ac.cross_core_set_flag(READY + slot, "FIX")

    for slot in range(2):
        ac.wait_flag("MTE1", "MTE2", slot)
        ac.wait_flag("M", "MTE1", slot)
        ac.cross_core_wait_flag(FREE + slot, "FIX")


def activate(c, halves, corners):
    t = ac.alloc("UB", (HALF, TILE_N), ac.fp32)
    for slot in range(2):
        ac.cross_core_set_flag(FREE + slot, "MTE3")
    for turn, (row, column) in enumerate(corners):
        slot, row = turn % 2, row + ac.sub_block_idx() * HALF
        x = halves[slot]
        ac.cross_core_wait_flag(READY + slot, "V")
        # The tanh form of GELU, as x / (1 + exp(-1.5958 (x + 0.044715 x^3))).
        ac.mul(t, x, x)
        ac.mul(t, t, -0.0713548163)
        ac.add(t, t, -1.5957691216)
        ac.mul(t, t, x)
        ac.exp(t, t)
        ac.add(t, t, 1.0)
        ac.div(x, x, t)
        ac.set_flag("V", "MTE3", slot)
        ac.wait_flag("V", "MTE3", slot)
        ac.copy(c[row : row + HALF, column : column + TILE_N], x)
        ac.cross_core_set_flag(FREE + slot, "MTE3")


def reference(a, b):
    x = a.astype(np.float32) @ b.astype(np.float32).T
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
