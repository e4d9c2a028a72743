"""A top-1 MoE dispatch on one vector core, with one expert on each rank. It uses the windows by hand.

There is only one set of slots, so the ranks must synchronise between two launches.
"""

from cannsim_perf import ascendc as ac

STATUS_BYTES = 1 << 20  # The flags come first in a window, and the slots after them.
CELL_BYTES, ORIGIN_BYTES = 32, 12


def hand_over(source, target):
    ac.set_flag(source, target)
    ac.wait_flag(source, target)


@ac.kernel("vector")
def moe_dispatch(
    comm: ac.Comm,
    x: ac.Ptr[ac.fp16],
    expert_ids: ac.Ptr[ac.int32],
    expand_x: ac.Ptr[ac.fp16],
    expand_idx: ac.Ptr[ac.int32],
    expert_token_nums: ac.Ptr[ac.int64],
    ep_recv_counts: ac.Ptr[ac.int32],
    workspace: ac.Ptr,
    tiling: ac.Ptr[ac.int64],
):
    bs, h = (ac.get_value(tiling.view(2)[field]) for field in range(2))
    row_bytes = -(-2 * h // 32) * 32
    if (needed := STATUS_BYTES + comm.size * bs * (row_bytes + ORIGIN_BYTES)) > comm.window_bytes:
        raise ValueError(
            f"this needs an HCCL_BUFFSIZE of {-(-needed // 2**20)} MB, and it is {comm.window_bytes >> 20}"
        )
    row, origin, cell = ac.alloc("UB", h, ac.fp16), ac.alloc("UB", 3, ac.int32), ac.alloc("UB", 2, ac.int32)

    def slot(owner, source, number):
        start = comm.window(owner) + STATUS_BYTES + (source * bs + number) * (row_bytes + ORIGIN_BYTES)
        return start.view(h, dtype=ac.fp16), (start + row_bytes).view(3, dtype=ac.int32)

    def cells(owner):
        """For each source, a flag and then a count."""
        return comm.window(owner).view(comm.size, CELL_BYTES // 4, dtype=ac.int32)[:, :2]

    def fill(buffer, *values):
        for index, value in enumerate(values):
            ac.set_value(buffer[index], value)
        hand_over("S", "MTE3")

    sent = [0] * comm.size
    for token in range(bs):
        owner = ac.get_value(expert_ids.view(bs)[token])
        ac.copy(row, x.view(bs, h)[token])
        fill(origin, comm.rank, token, 0)
        hand_over("MTE2", "MTE3")
        for there, here in zip(slot(owner, comm.rank, sent[owner]), (row, origin), strict=True):
            ac.copy(there, here)
        hand_over("MTE3", "S")
        sent[owner] += 1
    for owner, count in enumerate(sent):
        fill(cell, 1, count)
        ac.copy(cells(owner)[comm.rank], cell)
        hand_over("MTE3", "S")

    ac.wait_value(cells(comm.rank)[:, 0], 1)
    packed = 0
    for source in range(comm.size):
        count = ac.get_value(cells(comm.rank)[source, 1])
        ac.set_value(cells(comm.rank)[source, 0], 0)
        ac.set_value(ep_recv_counts.view(comm.size)[source], count)
        for number in range(count):
            for here, there in zip((row, origin), slot(comm.rank, source, number), strict=True):
                ac.copy(here, there)
            hand_over("MTE2", "MTE3")
            ac.copy((expand_x + packed * h).view(h), row)
            ac.copy((expand_idx + packed * 3).view(3), origin)
            hand_over("MTE3", "MTE2")
            packed += 1
    ac.set_value(expert_token_nums.view(1), packed)
