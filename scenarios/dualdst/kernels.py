"""Kernels in which a cube result is split between the two vector cores.

They take their sizes from their tensors, so a scenario's params are all that has to change.
"""

import pypto

mixed = pypto.frontend.jit(pass_options={"auto_mix_partition": 1})


def one_tile_product(a, b):
    """a @ b.T in fp32, as a single L0C tile."""
    (m, k), n = a.shape, b.shape[0]
    depth = min(k, 64)
    pypto.set_cube_tile_shapes([m, m], [depth, depth], [n, n])
    return pypto.matmul(a, b, pypto.DT_FP32, b_trans=True)


def column_halves(a, b):
    """The left and the right half of a @ b.T, each one vector tile."""
    product = one_tile_product(a, b)
    m, half = product.shape[0], product.shape[1] // 2
    pypto.set_vec_tile_shapes(m, half)
    return product[:, :half], product[:, half:]


def band(index, height):
    return slice(index * height, (index + 1) * height)


@mixed
def split_n(a, b, left, right):
    first, second = column_halves(a, b)
    left[:] = first + 1.0
    right[:] = second + 2.0


@mixed
def split_m(a, b, top, bottom):
    product = one_tile_product(a, b)
    half = top.shape[0]
    pypto.set_vec_tile_shapes(*top.shape)
    top[:] = product[:half] + 1.0
    bottom[:] = product[half:] + 2.0


@mixed
def chained_ops(a, b, left, right):
    first, second = column_halves(a, b)
    left[:] = (first + 1.0) * 2.0
    right[:] = second * 0.5 + 3.0


@mixed
def asymmetric_scale(a, b, left, right):
    first, second = column_halves(a, b)
    left[:] = first + 7.5
    right[:] = second * 1.25


@mixed
def max_gain(a, b, out, half):
    """One wide product in tiles of two strips. Even strips go to AIV0 and odd ones to AIV1."""
    m, k = a.shape
    depth = min(k, 64)
    pypto.set_cube_tile_shapes([m, m], [depth, depth], [2 * half, 2 * half])
    pypto.set_vec_tile_shapes(m, half)
    product = pypto.matmul(a, b, pypto.DT_FP32, b_trans=True)
    for strip in range(out.shape[1] // half):
        columns = band(strip, half)
        out[:, columns] = product[:, columns] + (1.0 + strip % 2)


@mixed
def long_chain(a, b, left, right, pairs, depth):
    """Independent products, each half followed by `depth` additions."""
    m, n = a.shape[0] // pairs, b.shape[0] // pairs
    for index in range(pairs):
        first, second = column_halves(a[band(index, m)], b[band(index, n)])
        for step in range(depth):
            first = first + 0.5 * (step + 1)
            second = second + (0.25 + 0.5 * step)
        left[band(index, m)] = first
        right[band(index, m)] = second


@mixed
def link_chain(a, b, left, right):
    """The left half of each product is the next product's input. Only the last right half is read."""
    n = 2 * a.shape[1]
    links = b.shape[0] // n
    for index in range(links):
        first, second = column_halves(a, b[band(index, n)])
        last = index == links - 1
        a = left if last else pypto.tensor(left.shape, pypto.DT_FP32, f"left {index}")
        unread = right if last else pypto.tensor(right.shape, pypto.DT_FP32, f"right {index}")
        a[:] = first + 0.5
        unread[:] = second + 0.25


@mixed
def mega(a, b, left, right, pairs):
    """Hundreds of independent products, each half followed by one addition."""
    m, n = a.shape[0] // pairs, b.shape[0] // pairs
    for index in range(pairs):
        first, second = column_halves(a[band(index, m)], b[band(index, n)])
        left[band(index, m)] = first + 1.0
        right[band(index, m)] = second + 2.0
