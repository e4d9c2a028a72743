"""The runtime of one machine: its devices, their streams, and the host calls that drive them."""

from collections.abc import Sequence

from cannsim_perf.compiler.options import Target
from cannsim_perf.compiler.pipeline import compile_graph
from cannsim_perf.device.device import Hardware, World
from cannsim_perf.device.dispatch import run_image
from cannsim_perf.device.program import Image
from cannsim_perf.lang.graph import Graph
from cannsim_perf.runtime.buffers import Region
from cannsim_perf.runtime.hosts import Hosts
from cannsim_perf.runtime.ledger import Ledger
from cannsim_perf.runtime.streams import Marker, Queue, Work
from hwmodels.chip import Chip, time_ps


class Runtime:
    def __init__(self, chip: Chip, devices: int, *, data: bool, dual_dst: bool, unit_flag: bool) -> None:
        # A copy of our own, since a chip remembers which of its figures were read.
        self.chip = chip.changed({})
        self.world = World(self.chip, data)
        self.target = Target(self.chip, dual_dst, unit_flag)
        self.devices = [Hardware(self.world, index) for index in range(devices)]
        self.hosts = Hosts(self.world)
        self.ledger = Ledger(self.world)

    def queue(self, device: int, name: str) -> Queue:
        return Queue(self.devices[device], name, self.ledger)

    def marker(self, name: str) -> Marker:
        return Marker(self.world.engine, name)

    def compile(self, graph: Graph) -> Image:
        image = compile_graph(graph, self.target)
        self.ledger.images.append(image)
        if image.note:
            self.ledger.notes[f"{image.name}: {image.note}"] = None
        return image

    def submit(self, queue: Queue, work: Work) -> None:
        task = self.ledger.new_task()
        self.hosts.call(f"launch {work.name}", time_ps(self.chip, "host.launch_us"), task)
        queue.submit(work, task)

    def record(self, queue: Queue, marker: Marker) -> None:
        self.hosts.call("record event", time_ps(self.chip, "host.event_us"))
        queue.record(marker)

    def wait(self, queue: Queue, marker: Marker) -> None:
        self.hosts.call("wait event", time_ps(self.chip, "host.event_us"))
        queue.wait(marker)

    def synchronize(self, queue: Queue) -> None:
        self.hosts.wait("synchronize", queue.record(self.marker("the host")).reached, str(queue))

    def warm_l2(self, device: int, region: Region) -> None:
        """Put a tensor in L2, as if a kernel had just read it."""
        if region.nbytes:
            cache, block = self.devices[device].npu.l2_cache, region.block
            cache.access(block, block.nbytes, region.offset, [(region.nbytes, 1)], write=False)


def kernel_work(hardware: Hardware, name: str, image: Image, arguments: Sequence[Region]) -> Work:
    located = [(region.block, region.offset) for region in arguments]
    return Work(name, "kernel", lambda usage: run_image(hardware, image, located, usage), image.instructions)
