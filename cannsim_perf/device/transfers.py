"""Copies between a core and global memory: their bursts, their L2 hits and their share of bandwidth."""

import math
from typing import NamedTuple

import simpy

from cannsim_perf.device.costs import path_of
from cannsim_perf.device.isa import SCRATCH, Instr, Operand
from cannsim_perf.device.memory import Block
from hwmodels.chip import Chip, bytes_per_ps, time_ps
from hwmodels.npu import Npu
from hwmodels.sharing import FairShare, Route


def global_operand(instr: Instr) -> Operand | None:
    return next((each for each in (*instr.outs, *instr.sources()) if each.slot >= SCRATCH), None)


class Transfer:
    """What is known of such a copy before it runs."""

    def __init__(self, chip: Chip, instr: Instr, operand: Operand) -> None:
        path = path_of(instr)
        self.slot = operand.slot
        self.offset = operand.offset
        self.nbytes = operand.nbytes
        self.write = operand is instr.outs[0]
        self.region = instr.region or operand
        self.shared_region = instr.region is not None
        self.region_runs = self.region.runs()
        self.region_bytes = math.prod(count for count, _ in self.region_runs)
        self.bytes_per_ps = bytes_per_ps(chip, f"{path}.rate_gb_s")
        if instr.op == "fixpipe":
            per_ps = chip["fix.elements_per_cycle"] * chip["cores.clock_mhz"] / 1e6
            self.bytes_per_ps = min(self.bytes_per_ps, per_ps * operand.dtype.itemsize)
        self.latency_ps = time_ps(chip, f"{path}.latency_ns")
        self.least_ps = int(self.nbytes / self.bytes_per_ps)
        self._granule = int(chip["gm.granule_bytes"])
        self._runs = operand.runs()
        # A copy cannot transpose, but for moving one element at a time.
        if (instr.sources()[0] if self.write else instr.outs[0]).fastest_axis() != operand.fastest_axis():
            self._runs = [(operand.size, self._granule), (operand.dtype.itemsize, 1)]
        self._wire_bytes: dict[int, float] = {}

    def wire_bytes(self, address: int) -> float:
        """The bytes that the path carries, as every burst occupies each granule that it touches."""
        granule = self._granule
        skew = address % granule
        if skew not in self._wire_bytes:
            *outer, (burst, _) = self._runs
            # Bursts start at every offset into a granule that the strides can reach, equally often.
            step = math.gcd(granule, *(stride for _, stride in outer))
            touched = [-(-(start + burst) // granule) for start in range(skew % step, granule, step)]
            bursts = self.nbytes / burst
            self._wire_bytes[skew] = bursts * granule * sum(touched) / len(touched)
        return self._wire_bytes[skew]


class Lookup(NamedTuple):
    """L2's answer for a region, per byte of it."""

    fetched: float
    hbm: float


class MemorySystem:
    def __init__(self, chip: Chip, npu: Npu, share: FairShare) -> None:
        self._npu = npu
        self._share = share
        self.gap_ps = time_ps(chip, "gm.transfer_gap_ns")
        self._miss_ps = time_ps(chip, "hbm.miss_latency_ns")
        self._miss_bytes_per_ps = bytes_per_ps(chip, "hbm.core_rate_gb_s")

    def look_up(self, transfer: Transfer, block: Block, base: int) -> tuple[Lookup, int]:
        """Bring the transfer's region into L2. Also gives the bytes that this moves in HBM."""
        fetched, written_back = self._npu.l2_cache.access(
            block, block.nbytes, base + transfer.region.offset, transfer.region_runs, transfer.write
        )
        size = transfer.region_bytes
        return Lookup(fetched / size, (fetched + written_back) / size), fetched + written_back

    def start(self, transfer: Transfer, lookup: Lookup, base: int, ready_ps: int, free_ps: int) -> simpy.Event:
        """Requests are pipelined: the latency counts from `ready_ps`, and may pass while the pipe is busy."""
        wire = transfer.wire_bytes(base + transfer.offset) / transfer.nbytes
        cap = transfer.bytes_per_ps / wire
        first_data_ps = ready_ps + transfer.latency_ps
        if lookup.fetched:
            cap = min(cap, self._miss_bytes_per_ps / lookup.fetched)
            first_data_ps += self._miss_ps
        l2 = (self._npu.l2, wire)
        route = Route((l2, (self._npu.hbm, lookup.hbm)) if lookup.hbm else (l2,), cap)
        return self._share.transfer(route, transfer.nbytes, max(first_data_ps, free_ps + self.gap_ps))
