"""Runs a scenario: every rank's host submits the steps, and then waits for its streams."""

import hashlib
import math
from collections.abc import Callable

from cannsim_perf.device.memory import Block
from cannsim_perf.errors import InputError
from cannsim_perf.result import Result
from cannsim_perf.runtime.buffers import Region
from cannsim_perf.runtime.core import Runtime
from cannsim_perf.runtime.streams import Marker
from cannsim_perf.scenario.actions import Planner
from cannsim_perf.scenario.inits import fill
from cannsim_perf.scenario.model import Scenario, TensorSpec, leaves, unrolled
from cannsim_perf.scenario.usercode import UserCode

# Instructions issued, instructions submitted, and simulated picoseconds.
Progress = Callable[[int, int, int], None]


class Player:
    """Making one compiles the kernels and reserves the memory, which finds any bad input."""

    def __init__(self, scenario: Scenario, data: bool, verify: bool) -> None:
        self._scenario = scenario
        options = scenario.options
        self.runtime = Runtime(
            scenario.chip, scenario.ranks, data=data, dual_dst=options.dual_dst, unit_flag=options.unit_flag
        )
        self._steps = list(leaves(scenario.steps))
        self._regions = [
            {name: self._reserve(tensor, rank) for name, tensor in scenario.tensors.items()}
            for rank in range(scenario.ranks)
        ]
        planner = Planner(self.runtime, UserCode(scenario.folder), verify and data)
        self._actions = {step: planner.plan(step) for step in self._steps}

    def play(self, progress: Progress | None = None) -> Result:
        scenario, runtime, world = self._scenario, self.runtime, self.runtime.world
        if progress is not None:
            world.on_progress = lambda: progress(
                world.instructions_issued, world.instructions_submitted, world.engine.now_ps
            )
        for rank in range(scenario.ranks):
            self._initialise(rank)
        runtime.hosts.run_ranks(self._host, scenario.ranks)
        result = runtime.ledger.result(scenario.name, runtime.devices)
        result.settings = scenario.settings
        if world.data:
            self._collect_outputs(result)
        return result

    def _reserve(self, tensor: TensorSpec, rank: int) -> Region:
        nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
        if tensor.place != "device":
            return Region(Block(nbytes, tensor.place, tensor.name), 0, tensor.shape, tensor.dtype)
        try:
            return Region(
                self.runtime.devices[rank].allocate(nbytes, tensor.name), 0, tensor.shape, tensor.dtype
            )
        except InputError as error:
            raise tensor.at.error(str(error)) from None

    def _initialise(self, rank: int) -> None:
        scenario = self._scenario
        for name, tensor in scenario.tensors.items():
            region = self._regions[rank][name]
            if tensor.init is not None:
                if self.runtime.world.data:
                    fill(region.array(), tensor, tensor.init, scenario.folder, scenario.options.seed, rank)
                if scenario.options.l2 == "warm" and tensor.place == "device":
                    self.runtime.warm_l2(rank, region)

    def _host(self, rank: int) -> None:
        runtime, regions = self.runtime, self._regions[rank]
        mine = [step for step in self._steps if rank in step.ranks]
        order = {step.name: position for position, step in enumerate(mine)}
        queues = {name: runtime.queue(rank, name) for name in dict.fromkeys(step.stream for step in mine)}
        works = {
            step: self._actions[step](
                runtime.devices[rank], [regions[t.name] for t in (*step.inputs, *step.outputs)]
            )
            for step in mine
        }
        # `after` means a step's latest submission, or its next one if it comes later in the file.
        upcoming = {name: runtime.marker(f"step '{name}'") for step in mine for name in step.after}
        latest: dict[str, Marker] = {}
        for step in unrolled(self._scenario.steps):
            if step in works:
                queue = queues[step.stream]
                for name in step.after:
                    runtime.wait(queue, latest[name] if order[name] < order[step.name] else upcoming[name])
                runtime.submit(queue, works[step])
                if step.name in upcoming:
                    latest[step.name] = upcoming[step.name]
                    upcoming[step.name] = runtime.marker(f"step '{step.name}'")
                    runtime.record(queue, latest[step.name])
                if any(tensor.place == "host" for tensor in (*step.inputs, *step.outputs)):
                    runtime.synchronize(queue)  # A copy with pageable memory returns when it is done.
        for queue in queues.values():
            runtime.synchronize(queue)

    def _collect_outputs(self, result: Result) -> None:
        holders: dict[str, set[int]] = {}
        for step in self._steps:
            for tensor in step.outputs:
                holders.setdefault(tensor.name, set()).update(step.ranks)
        for name, ranks in holders.items():
            digest = hashlib.sha256()
            for rank in sorted(ranks):
                region = self._regions[rank][name]
                digest.update(region.bytes().data)
                result.outputs[name if self._scenario.ranks == 1 else f"{name}.rank{rank}"] = region.array()
            result.output_sha256[name] = digest.hexdigest()
