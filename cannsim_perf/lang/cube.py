"""`matmul`, and the calls that set tile shapes."""

from collections.abc import Sequence
from typing import Any

from cannsim_perf import dtypes
from cannsim_perf.dtypes import DType
from cannsim_perf.errors import caller_error
from cannsim_perf.lang.graph import CubeTiles, current_graph
from cannsim_perf.lang.tensor import Tensor, broadcast, positive_sizes

RESULT_DTYPES: dict[DType, tuple[DType, ...]] = {
    dtypes.FP16: (dtypes.FP16, dtypes.FP32),
    dtypes.BF16: (dtypes.BF16, dtypes.FP32),
    dtypes.FP32: (dtypes.FP32,),
    dtypes.INT8: (dtypes.INT32,),
    **dict.fromkeys(dtypes.FP8, (dtypes.FP16, dtypes.BF16, dtypes.FP32)),
}


def set_vec_tile_shapes(*sizes: int) -> None:
    """The largest tile of the vector operations that follow, a size for each axis."""
    if not sizes:
        raise caller_error("set_vec_tile_shapes needs a size for each axis")
    current_graph().vec_tile = positive_sizes(sizes, "the vector tile")


def set_cube_tile_shapes(m: Sequence[int], k: Sequence[int], n: Sequence[int], enable_split_k: bool = False) -> None:
    """The tiles of the matmuls that follow. Each argument is [size in L0, size in L1]."""
    if enable_split_k:
        raise caller_error("enable_split_k is not supported")
    pairs = []
    for axis, given in zip("mkn", (m, k, n), strict=True):
        sizes = positive_sizes(given, f"the cube tile's {axis}")
        if len(sizes) != 2 or sizes[1] % sizes[0]:
            raise caller_error(
                f"found {list(sizes)} for the cube tile's {axis}, needs [L0, L1] with L1 a multiple of L0"
            )
        pairs.append((sizes[0], sizes[1]))
    current_graph().cube_tiles = CubeTiles(*pairs)


def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: DType,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: dict[str, Any] | None = None,
) -> Tensor:
    """The product over the last two axes. Leading axes broadcast."""
    graph = current_graph()
    if c_matrix_nz or extend_params:
        raise caller_error(f"matmul's {'c_matrix_nz' if c_matrix_nz else 'extend_params'} is not supported")
    if not (isinstance(input, Tensor) and isinstance(mat2, Tensor)):
        raise caller_error("matmul needs two pypto tensors")
    if graph.cube_tiles is None:
        raise caller_error("call set_cube_tile_shapes before matmul")
    a, b = input.value, mat2.value
    shapes = f"{list(a.shape)} and {list(b.shape)}"
    if len(a.shape) != len(b.shape) or len(a.shape) < 2:
        raise caller_error(f"matmul found the shapes {shapes}, needs equal ranks of 2 or more")
    if a.dtype is not b.dtype and not (a.dtype in dtypes.FP8 and b.dtype in dtypes.FP8):
        raise caller_error(f"matmul found {a.dtype} and {b.dtype}, needs equal dtypes")
    if a.dtype not in RESULT_DTYPES:
        raise caller_error(f"matmul found {a.dtype}, needs one of {', '.join(map(str, RESULT_DTYPES))}")
    if out_dtype not in RESULT_DTYPES[a.dtype]:
        allowed = " or ".join(map(str, RESULT_DTYPES[a.dtype]))
        raise caller_error(f"matmul of {a.dtype} cannot give {out_dtype}; out_dtype must be {allowed}")
    m, k = a.shape[-2:][:: -1 if a_trans else 1]
    other_k, n = b.shape[-2:][:: -1 if b_trans else 1]
    if k != other_k:
        raise caller_error(
            f"matmul found K = {k} and {other_k} in the shapes {shapes} "
            f"(a_trans={a_trans}, b_trans={b_trans}), needs them equal"
        )
    shape = (*broadcast("matmul", a.shape[:-2], b.shape[:-2]), m, n)
    node = graph.add(
        "matmul", (a, b), shape, out_dtype, a_trans=bool(a_trans), b_trans=bool(b_trans), tiles=graph.cube_tiles
    )
    return Tensor.of(node.whole())
