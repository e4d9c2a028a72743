"""The resources of one device. Each is built on first use, which keeps a large cluster cheap."""

from functools import cached_property

import simpy

from hwmodels.chip import Chip, bytes_per_ps
from hwmodels.cores import CorePool
from hwmodels.engine import Engine
from hwmodels.l2 import L2Cache
from hwmodels.sharing import Bandwidth


class Npu:
    def __init__(self, engine: Engine, chip: Chip) -> None:
        self._engine = engine
        self._chip = chip
        self.bandwidths: list[Bandwidth] = []

    def _bandwidth(self, name: str, key: str, efficiency: float = 1) -> Bandwidth:
        self.bandwidths.append(Bandwidth(name, bytes_per_ps(self._chip, key) * efficiency))
        return self.bandwidths[-1]

    @cached_property
    def cores(self) -> CorePool:
        return CorePool(self._engine, self._chip)

    def discard_buffers(self) -> None:
        for core in self.cores.all if "cores" in vars(self) else ():
            core.buffers.clear()

    @cached_property
    def aicpu(self) -> simpy.Store:
        """The free AICPU threads, by number."""
        threads = simpy.Store(self._engine)
        threads.items.extend(range(int(self._chip["aicpu.threads"])))
        return threads

    @cached_property
    def copy_engines(self) -> simpy.Resource:
        return simpy.Resource(self._engine, int(self._chip["dma.engines"]))

    @cached_property
    def gang_lock(self) -> simpy.Resource:
        """Held while a kernel gathers all its cores, so that two cannot each hold some and wait for the rest."""
        return simpy.Resource(self._engine)

    @cached_property
    def ccu(self) -> simpy.Resource:
        return simpy.Resource(self._engine, int(self._chip["hccl.ccu_engines"]))

    @cached_property
    def l2_cache(self) -> L2Cache:
        chip = self._chip
        return L2Cache(int(chip["l2.capacity_mib"] * 2**20), int(chip["l2.line_bytes"]), chip["l2.safe_share"])

    @cached_property
    def l2(self) -> Bandwidth:
        return self._bandwidth("L2", "l2.bandwidth_gb_s")

    @cached_property
    def l2_writes(self) -> Bandwidth:
        return self._bandwidth("L2 writes", "l2.write_gb_s")

    @cached_property
    def hbm(self) -> Bandwidth:
        return self._bandwidth("HBM", "hbm.bandwidth_gb_s", self._chip["hbm.efficiency"])

    @cached_property
    def h2d(self) -> Bandwidth:
        return self._bandwidth("host link to device", "host_link.h2d_gb_s")

    @cached_property
    def d2h(self) -> Bandwidth:
        return self._bandwidth("host link from device", "host_link.d2h_gb_s")
