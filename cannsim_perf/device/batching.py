"""Turns a program's K loops into one product each, straight from global memory.

It follows the copies through L1, L0A and L0B by their addresses, and knows nothing of what the compiler meant. So a
wrong address either gives the same wrong result as singly, or cannot be followed, and then nothing is batched.
"""

from dataclasses import replace

from cannsim_perf.device.isa import L0A, L0B, L1, Instr, Operand

_Copies = list[tuple[Operand, Operand]]  # Tiles on the chip, each with the part of global memory that it holds.


def batch_products(instrs: list[Instr]) -> list[Instr]:
    """Instructions with the same effect on L0C, UB and global memory, up to the order of sums."""
    written = {out.slot for instr in instrs for out in instr.outs}
    copies: _Copies = []
    batched: list[Instr] = []
    for instr in instrs:
        sources = instr.sources()
        origins = [each if each.slot not in written else _origin(each, copies) for each in sources]
        for out in instr.outs:
            copies = [each for each in copies if not _overlap(each[0], out)]
        if instr.op == "mmad":
            a, b = origins[:2]
            if a is None or b is None:
                return instrs
            longer = _joined(batched[-1], instr, a, b) if batched else None
            batched[len(batched) - bool(longer) :] = [longer or replace(instr, ins=(a, b, *instr.ins[2:]))]
        elif instr.op == "copy" and _is_operand(instr.outs[0]):
            if origins[0] is None or (origins[0].shape, origins[0].dtype) != (instr.outs[0].shape, instr.outs[0].dtype):
                return instrs
            copies.append((instr.outs[0], origins[0]))
        elif any(_overlap(each, tile) for each in sources for tile, _ in copies):
            return instrs
        else:
            batched.append(instr)
    return batched


def _is_operand(tile: Operand) -> bool:
    return tile.slot in (L1, L0A, L0B) and len(tile.shape) == 2


def _overlap(one: Operand, other: Operand) -> bool:
    return one.slot == other.slot and one.offset < other.end and other.offset < one.end


def _origin(part: Operand, copies: _Copies) -> Operand | None:
    for tile, origin in copies if _is_operand(part) else ():
        if part.dtype is tile.dtype and _overlap(part, tile):
            transposed = part.strides != tile.strides
            upright = part.matrix(transposed)
            row, rest = divmod(part.offset - tile.offset, tile.strides[0])
            starts = (row, rest // tile.strides[1])
            ends = (start + size <= room for start, size, room in zip(starts, upright.shape, tile.shape, strict=True))
            if row >= 0 and all(ends) and tile.part(starts, upright.shape) == upright:
                return origin.part(starts, upright.shape).matrix(transposed)
    return None


def _joined(before: Instr, instr: Instr, a: Operand, b: Operand) -> Instr | None:
    """One mmad for both, if the second goes on along K where the first ends."""
    alike = (before.op, before.outs, before.hf32, before.options) == (instr.op, instr.outs, instr.hf32, instr.options)
    if not (alike and instr.accumulate and len(instr.ins) == 2):
        return None
    (first_a, first_b), (m, more), n = before.sources()[:2], a.shape, b.shape[1]
    k = first_a.shape[1]
    if (first_a.part((0, k), a.shape), first_b.part((k, 0), b.shape)) != (a, b):
        return None
    whole = first_a._replace(shape=(m, k + more)), first_b._replace(shape=(k + more, n))
    return replace(before, ins=(*whole, *before.ins[2:]))
