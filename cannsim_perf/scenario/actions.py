"""Turns each step of a scenario into work for a stream, with the check that verifies it."""

from collections.abc import Callable, Hashable, Sequence

from cannsim_perf.device.device import Hardware
from cannsim_perf.device.program import Image
from cannsim_perf.errors import InputError, suggest
from cannsim_perf.lang import reference
from cannsim_perf.lang.graph import Graph
from cannsim_perf.lang.jit import JitKernel, TensorType
from cannsim_perf.lang.reference import Expected
from cannsim_perf.runtime.buffers import Region
from cannsim_perf.runtime.copies import copy_work
from cannsim_perf.runtime.core import Runtime, kernel_work
from cannsim_perf.runtime.streams import Work
from cannsim_perf.scenario.model import Step
from cannsim_perf.scenario.usercode import UserCode
from cannsim_perf.scenario.verify import mismatch

# Makes a step's work on one device, given its `in` and then its `out` tensors there.
Action = Callable[[Hardware, Sequence[Region]], Work]
# What the tensors at some of those positions should hold after the step, given them all before it.
Reference = Callable[[Sequence[Region]], dict[int, Expected]]

OPS = ("memcpy",)


class Planner:
    """Checks and compiles steps. Nothing here depends on a rank or on data."""

    def __init__(self, runtime: Runtime, code: UserCode, verify: bool) -> None:
        self._runtime = runtime
        self._code = code
        self._verify = verify
        self._compiled: dict[Hashable, tuple[Graph, Image]] = {}

    def plan(self, step: Step) -> Action:
        if step.kernel is not None:
            return self._kernel(step, step.kernel)
        op = str(step.op)
        if op.lower() not in OPS:
            raise (step.at / "op").error(f"no operator named '{op}'; {suggest(op, OPS)}")
        return self._memcpy(step)

    def _checked(self, step: Step, work: Work, regions: Sequence[Region], expect: Reference) -> Work:
        names = [tensor.name for tensor in (*step.inputs, *step.outputs)]

        def check() -> Callable[[], list[str]]:
            expected = expect(regions)
            return lambda: [
                wrong
                for at, each in expected.items()
                if (
                    wrong := mismatch(names[at], regions[at].array(), regions[at].dtype, each, step.tolerance)
                )
            ]

        work.check = check if self._verify else None
        return work

    def _memcpy(self, step: Step) -> Action:
        if len(step.inputs) != 1 or len(step.outputs) != 1:
            raise step.at.error("memcpy needs one `in` tensor and one `out` tensor")
        for key in step.attributes:
            raise (step.at / "with" / key).error("memcpy has no attributes")
        source, out = step.inputs[0], step.outputs[0]
        if (source.shape, source.dtype) != (out.shape, out.dtype):
            raise (step.at / "out").error(
                f"{out.name} is {list(out.shape)} {out.dtype}, "
                f"needs {list(source.shape)} {source.dtype} like {source.name}"
            )
        if "device" not in (source.place, out.place):
            raise step.at.error("a stream cannot copy from host memory to host memory")

        def expect(regions: Sequence[Region]) -> dict[int, Expected]:
            return {1: Expected(reference.widened(regions[0].array().copy(), source.dtype))}

        return lambda hardware, regions: self._checked(
            step, copy_work(hardware, step.name, regions[1], regions[0]), regions, expect
        )

    def _kernel(self, step: Step, given: str) -> Action:
        at, tensors = step.at / "kernel", [*step.inputs, *step.outputs]
        kernel = self._code.function(given, at)
        if not isinstance(kernel, JitKernel):
            raise at.error(f"{given} is not a kernel; decorate it with pypto.frontend.jit")
        for tensor in tensors:
            if tensor.place != "device":
                raise step.at.error(
                    f"{tensor.name} is in {tensor.place} memory; a kernel needs device tensors"
                )
        firsts = [tensors.index(tensor) for tensor in tensors]
        types = tuple(
            TensorType(each.shape, each.dtype, first) for each, first in zip(tensors, firsts, strict=True)
        )
        key = (kernel, types, repr(step.attributes))
        if key not in self._compiled:
            try:
                with self._code.running():
                    graph = kernel.record(types, step.attributes)
                self._compiled[key] = (graph, self._runtime.compile(graph))
            except InputError as error:
                raise step.at.error(str(error)) from None
        graph, image = self._compiled[key]
        written, outs = graph.written_arguments(), set(firsts[len(step.inputs) :])
        for index in sorted(written - outs):
            raise (step.at / "in").error(f"{kernel.name} writes {tensors[index].name}; list it in `out`")
        for index in sorted(outs - written):
            raise (step.at / "out").error(
                f"{kernel.name} never writes {tensors[index].name}; "
                "write with `out[:] = value`, not `out = value`"
            )

        def expect(regions: Sequence[Region]) -> dict[int, Expected]:
            return reference.evaluate(graph, [region.array() for region in regions])

        return lambda hardware, regions: self._checked(
            step, kernel_work(hardware, step.name, image, regions), regions, expect
        )
