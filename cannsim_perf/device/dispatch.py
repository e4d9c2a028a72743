"""Runs a compiled kernel: as blocks, or by the AICPU, which hands each task to a core when its inputs are ready."""

import itertools
from collections import deque
from collections.abc import Sequence

import numpy as np

from cannsim_perf.device.assemble import Code
from cannsim_perf.device.blocks import run_blocks
from cannsim_perf.device.device import Hardware, Usage
from cannsim_perf.device.executor import Executor, Frame
from cannsim_perf.device.isa import BUFFERS, FIRST_WINDOW, LANES, SCRATCH
from cannsim_perf.device.memory import Block
from cannsim_perf.device.program import IN_FLIGHT, Image, Task
from cannsim_perf.dtypes import Array
from hwmodels.chip import time_ps
from hwmodels.cores import Core
from hwmodels.engine import Steps

# A tensor in global memory: its block and its offset there.
Located = tuple[Block, int]

_UNUSED: tuple[Array, int] = (np.empty(0, np.uint8), 0)


def hold_aicpu(hardware: Hardware, usage: Usage, what: str, work: int | Steps) -> Steps:
    """Occupy one AICPU thread, for some picoseconds or while `work` runs."""
    engine, trace = hardware.world.engine, hardware.world.trace
    thread = yield hardware.npu.aicpu.get()
    start_ps = engine.now_ps
    if isinstance(work, int):
        yield engine.after(work)
    else:
        yield from work
    track = trace.track(hardware.index, "AICPU", f"thread {thread}")
    track.add(start_ps, engine.now_ps, trace.label(what, "AICPU"), usage.task)
    hardware.npu.aicpu.put(thread)


def run_image(hardware: Hardware, image: Image, given: Sequence[Located], usage: Usage, arguments: int) -> Steps:
    """`given` are its `arguments`, and then its workspaces if the caller provides those."""
    chip, engine = hardware.world.chip, hardware.world.engine
    lacking = image.workspace_bytes[len(given) - arguments :]
    workspaces = [hardware.allocate(size, f"a workspace of {image.name}") for size in lacking]
    tensors = [*given, *((block, 0) for block in workspaces)]
    yield engine.after(time_ps(chip, "launch.kernel_start_us"))
    if image.phases is None:
        yield from hold_aicpu(hardware, usage, "start", time_ps(chip, "aicpu.launch_us"))
        if image.tasks:
            yield _Dispatch(hardware, image, tensors, usage).done
    else:
        for first, last in itertools.pairwise(itertools.accumulate(image.phases, initial=0)):
            if first:
                yield engine.after(time_ps(chip, "sync.all_core_flag_ns"))
            yield from _run_phase(hardware, image.tasks[first:last], tensors, usage)
    for block in workspaces:
        hardware.release(block)


def _run_phase(hardware: Hardware, tasks: list[Task], tensors: list[Located], usage: Usage) -> Steps:
    def run_block(index: int, cores: tuple[Core, ...]) -> Steps:
        return _run_task(Executor(hardware, cores, usage), tasks[index], tensors)

    return run_blocks(hardware, tasks[0].kind, len(tasks), run_block)


class _Dispatch:
    def __init__(self, hardware: Hardware, image: Image, tensors: list[Located], usage: Usage) -> None:
        self._hardware = hardware
        self._tasks = image.tasks
        self._tensors = tensors
        self._usage = usage
        self._engine = hardware.world.engine
        self._missing = [len(task.needs) for task in image.tasks]
        self._left = len(image.tasks)
        self._successors: list[list[int]] = [[] for _ in image.tasks]
        self.done = self._engine.event()
        for index, task in enumerate(image.tasks):
            for needed in task.needs:
                self._successors[needed].append(index)
            if not task.needs:
                self._engine.spawn(self._run(index))

    def _run(self, index: int) -> Steps:
        hardware, engine, usage = self._hardware, self._engine, self._usage
        chip, task = hardware.world.chip, self._tasks[index]
        cores = yield hardware.npu.cores.request(task.kind)
        yield from hold_aicpu(hardware, usage, "dispatch", time_ps(chip, "aicpu.dispatch_ns"))
        yield engine.after(time_ps(chip, "aicpu.signal_ns"))
        yield from _run_task(Executor(hardware, cores, usage), task, self._tensors)
        yield engine.after(time_ps(chip, "aicpu.reply_ns"))
        hardware.npu.cores.release(cores)
        yield from hold_aicpu(hardware, usage, "complete", time_ps(chip, "aicpu.complete_ns"))
        for successor in self._successors[index]:
            self._missing[successor] -= 1
            if not self._missing[successor]:
                engine.spawn(self._run(successor))
        self._left -= 1
        if not self._left:
            self.done.succeed()


def _run_task(executor: Executor, task: Task, tensors: list[Located]) -> Steps:
    """Play the S pipes' part: issue the task's instances, a few ahead of the pipes that run them."""
    hardware, lanes = executor.hardware, executor.lanes
    world = hardware.world
    scratch_bytes = max(linked.program.scratch_bytes for linked, _ in task.instances)
    scratch = hardware.scratch(next(iter(executor.cores.values())), scratch_bytes) if scratch_bytes else None
    in_flight: deque[list[tuple[int, int]]] = deque()
    gate_ps = world.engine.now_ps
    for turn, (linked, bindings) in enumerate(task.instances):
        if len(in_flight) == IN_FLIGHT:
            for number, last in in_flight.popleft():
                if last >= len(lanes[number].ends_ps):
                    yield lanes[number].pipe.reached(last)
                gate_ps = max(gate_ps, lanes[number].ends_ps[last])
        code = world.assembler.code(linked)
        shifts = linked.program.shift_bytes if turn % 2 else {}
        blocks = {
            slot: (tensors[tensor][0], tensors[tensor][1] + offset)
            for slot, (tensor, offset) in enumerate(bindings, FIRST_WINDOW)
        }
        if scratch is not None:
            blocks[SCRATCH] = (scratch, shifts.get(SCRATCH, 0))
        memories = _memories(executor, code, blocks, shifts) if world.data else []
        frame = Frame(memories, blocks, [lanes[n].fed if n in lanes else 0 for n in range(len(LANES))])
        origins = {core: executor.issue(core, gate_ps, length) for core, length in code.issue_ps.items()}
        for number, (steps, labels) in code.lanes.items():
            executor.feed(number, steps, labels, frame, origins[LANES[number][0]])
        in_flight.append([(number, lanes[number].fed - 1) for number in code.lanes])
        executor.usage.instructions += code.instructions
        executor.usage.dual_dst_pairs += code.dual_dst_pairs
        world.instructions_issued += code.instructions
        world.on_progress()
    yield from executor.finish()


def _memories(
    executor: Executor, code: Code, blocks: dict[int, Located], shifts: dict[int, int]
) -> list[tuple[Array, int]]:
    memories = [_UNUSED] * (max(code.reach_bytes) + 1)
    for slot, reach in code.reach_bytes.items():
        if slot < SCRATCH:
            core, name = BUFFERS[slot]
            memories[slot] = (executor.cores[core].buffer(name), shifts.get(slot, 0))
        else:
            block, base = blocks[slot]
            memories[slot] = (block.backed(base, base + reach), base)
    return memories
