"""What each instruction does to the modelled memories, in NumPy."""

from collections.abc import Callable, Sequence

import numpy as np

from cannsim_perf.device.isa import Instr, Operand
from cannsim_perf.device.vector import VECTOR_OPS
from cannsim_perf.dtypes import FP16, Array

# By slot: the bytes of the memory, and the address in it that offsets count from.
Memories = Sequence[tuple[Array, int]]
Effect = Callable[[Memories], None]

# NumPy converts half precision bit by bit; looking the value up is more than twice as fast.
with np.errstate(invalid="ignore"):
    _FP16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def view(operand: Operand, memories: Memories) -> Array:
    slot, offset, shape, strides, dtype = operand
    memory, base = memories[slot]
    return np.ndarray(shape, dtype.numpy, memory, base + offset, strides)


def effect_of(instr: Instr) -> Effect:
    if instr.op == "mmad":
        return _mmad(instr)
    if instr.op in ("copy", "fixpipe"):
        return _copy(instr) if len(instr.outs) == 1 else _dual_copy(instr)
    return _vector(instr)


def _copy(instr: Instr) -> Effect:
    out, source = instr.outs[0], instr.sources()[0]

    def copy(memories: Memories) -> None:
        view(out, memories)[...] = view(source, memories)

    return copy


def _dual_copy(instr: Instr) -> Effect:
    first, second = instr.outs
    source = instr.sources()[0]
    rows, columns = first.shape

    def dual_copy(memories: Memories) -> None:
        tile = view(source, memories)
        view(first, memories)[...] = tile[:rows, :columns]
        view(second, memories)[...] = tile[-rows:, -columns:]

    return dual_copy


def _mmad(instr: Instr) -> Effect:
    out, (a, b), accumulate = instr.outs[0], instr.sources(), instr.accumulate
    # Integers go through BLAS too: double precision holds every int32 sum exactly.
    wide = np.float32 if out.dtype.is_float else np.float64

    def widen(operand: Operand, memories: Memories) -> Array:
        tile = view(operand, memories)
        if operand.dtype is not FP16:
            return tile.astype(wide, copy=False)
        if operand.strides[0] < operand.strides[1]:
            return _FP16_VALUES.take(tile.T.view(np.uint16)).T
        return _FP16_VALUES.take(tile.view(np.uint16))

    def mmad(memories: Memories) -> None:
        product = widen(a, memories) @ widen(b, memories)
        if wide is np.float64:
            product = product.astype(np.int32)
        if accumulate:
            view(out, memories)[...] += product
        else:
            view(out, memories)[...] = product

    return mmad


def _vector(instr: Instr) -> Effect:
    out, compute = instr.outs[0], VECTOR_OPS[instr.op].compute
    # A scalar register holds the operand's type, so a scalar is rounded to it first.
    like = (instr.sources() or [out])[-1].dtype.numpy
    with np.errstate(over="ignore"):
        ins = [each if isinstance(each, Operand) else np.array(each).astype(like) for each in instr.ins]

    def vector(memories: Memories) -> None:
        view(out, memories)[...] = compute(*[view(i, memories) if isinstance(i, Operand) else i for i in ins])

    return vector
