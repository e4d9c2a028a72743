"""Copies between host and device memory, or within the device. They go past L2, straight to HBM."""

from cannsim_perf.device.device import Hardware, Usage
from cannsim_perf.runtime.buffers import Region
from cannsim_perf.runtime.streams import Work
from hwmodels.chip import time_ps
from hwmodels.engine import Steps
from hwmodels.sharing import Route


def copy_work(hardware: Hardware, name: str, out: Region, source: Region) -> Work:
    world, npu, nbytes = hardware.world, hardware.npu, source.nbytes
    to_device, from_device = out.block.place == "device", source.block.place == "device"

    def run(usage: Usage) -> Steps:
        if to_device and from_device:
            route, start_ps = Route(((npu.hbm, 2.0),)), time_ps(world.chip, "launch.kernel_start_us")
        else:
            route = Route(((npu.h2d if to_device else npu.d2h, 1.0), (npu.hbm, 1.0)))
            start_ps = time_ps(world.chip, "host_link.start_us")
        yield world.share.transfer(route, nbytes, world.engine.now_ps + start_ps)
        usage.hbm_bytes += nbytes * (to_device + from_device)
        if to_device:
            npu.l2_cache.invalidate(out.block, out.offset, nbytes)
        if world.data:
            out.bytes()[...] = source.bytes()

    return Work(name, "memcpy", run)
