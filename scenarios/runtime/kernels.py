"""Small kernels for the scenarios about the host's side of a program."""

import numpy as np
import pypto

from cannsim_perf import ascendc as ac


@pypto.frontend.jit
def product(a, b, c):
    pypto.set_cube_tile_shapes([128, 128], [64, 256], [256, 256])
    c[:] = pypto.matmul(a, b, c.dtype, b_trans=True)


@pypto.frontend.jit
def halve_and_add_one(x, y):
    pypto.set_vec_tile_shapes(16, 256)
    y[:] = x * 0.5 + 1.0


@ac.kernel("aicpu")
def sort_rows(x: ac.Ptr[ac.fp32], y: ac.Ptr[ac.fp32], rows: ac.int32, columns: ac.int32, ns_per_comparison: ac.fp32):
    """Each block sorts its share of the rows."""
    mine = range(ac.block_idx(), rows, ac.block_num())
    ac.spend_us(len(mine) * columns * np.log2(columns) * ns_per_comparison / 1000)
    for row in mine:
        ac.write(y.view(rows, columns)[row], np.sort(ac.read(x.view(rows, columns)[row])))


def sorted_rows(x):
    return np.sort(x)
