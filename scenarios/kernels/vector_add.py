"""z = x + y, scheduled by hand. With two buffers, a tile loads while the one before is added and stored."""

from cannsim_perf import ascendc as ac


@ac.kernel("vector")
def vector_add(
    x: ac.Ptr[ac.fp32], y: ac.Ptr[ac.fp32], z: ac.Ptr[ac.fp32], n: ac.int64, tile: ac.int32, buffers: ac.int32
):
    x_ub, y_ub, z_ub = (ac.alloc("UB", (buffers, tile), ac.fp32) for _ in range(3))
    for slot in range(buffers):  # Every buffer starts out free.
        ac.set_flag("V", "MTE2", slot)
        ac.set_flag("MTE3", "V", slot)

    for turn, start in enumerate(range(ac.block_idx() * tile, n, ac.block_num() * tile)):
        slot, count = turn % buffers, min(tile, n - start)
        ac.wait_flag("V", "MTE2", slot)
        ac.copy(x_ub[slot, :count], (x + start).view(count))
        ac.copy(y_ub[slot, :count], (y + start).view(count))
        ac.set_flag("MTE2", "V", slot)

        ac.wait_flag("MTE2", "V", slot)
        ac.wait_flag("MTE3", "V", slot)
        ac.add(z_ub[slot, :count], x_ub[slot, :count], y_ub[slot, :count])
        ac.set_flag("V", "MTE2", slot)
        ac.set_flag("V", "MTE3", slot)

        ac.wait_flag("V", "MTE3", slot)
        ac.copy((z + start).view(count), z_ub[slot, :count])
        ac.set_flag("MTE3", "V", slot)

    for slot in range(buffers):
        ac.wait_flag("V", "MTE2", slot)
        ac.wait_flag("MTE3", "V", slot)


def reference(x, y):
    return x + y
