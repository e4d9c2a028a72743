"""A scenario's collective steps: their groups, and their checks."""

from collections.abc import Callable, Sequence

from cannsim_perf.comm.calls import POINT_TO_POINT, HcclError
from cannsim_perf.comm.communicator import Group
from cannsim_perf.comm.settings import Settings
from cannsim_perf.comm.tensors import call_on
from cannsim_perf.errors import InputError
from cannsim_perf.runtime.buffers import Region
from cannsim_perf.runtime.core import Runtime
from cannsim_perf.runtime.queues import Work
from cannsim_perf.scenario import values
from cannsim_perf.scenario.model import Step
from cannsim_perf.scenario.verify import doubts, mismatch


class Collectives:
    """Steps with the same ranks, and the same `communicator` if they name one, share a communicator."""

    def __init__(self, runtime: Runtime, settings: Settings, verify: bool) -> None:
        self._runtime = runtime
        self._settings = settings
        self._verify = verify
        self._groups: dict[tuple[tuple[int, ...], str], Group] = {}

    def plan(self, step: Step, kind: str, rank: int, regions: Sequence[Region]) -> Work:
        attributes, ranks = dict(step.attributes), len(self._runtime.devices)
        given, label = attributes.pop("group", None), str(attributes.pop("communicator", ""))
        if given is None:
            devices = tuple(range(ranks) if kind in POINT_TO_POINT else sorted(step.ranks))
        else:
            at = step.at / "with" / "group"
            devices = tuple(
                values.integer(each, {}, at, 0, ranks - 1) for each in (given if isinstance(given, list) else [given])
            )
            if rank not in devices:
                raise at.error(f"rank {rank} issues the step, but is not in the group; give the step `ranks` too")
        try:
            if (devices, label) not in self._groups:
                name = f"communicator '{label}'" if label else self._runtime.new_name("communicator")
                self._groups[devices, label] = Group(self._runtime, devices, self._settings, name)
            count = len(step.inputs)
            call, source, out = call_on(kind, devices, rank, regions[:count], regions[count:], attributes)
            work, watch = self._groups[devices, label].work(devices.index(rank), step.name, call, source, out)
        except (InputError, HcclError) as error:
            raise step.at.error(f"step '{step.name}': {error}") from None

        def check() -> Callable[[], list[str]]:
            expect = watch()

            def compare() -> list[str]:
                if out is None:
                    return []
                expected = expect()
                if expected.slack is not None and not step.tolerance:
                    doubted = doubts(out.block.name, expected)
                    self._runtime.world.warnings |= dict.fromkeys(f"after '{step.name}', {each}" for each in doubted)
                return list(filter(None, [mismatch(out.block.name, out.array(), out.dtype, expected, step.tolerance)]))

            return compare

        work.check = check if self._verify else None
        return work
