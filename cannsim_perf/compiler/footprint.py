"""Which bytes of its tensors a kernel reads and writes, for the hazard checker."""

from collections.abc import Iterable

from cannsim_perf.device.isa import Operand, Runs
from cannsim_perf.device.program import Footprint
from cannsim_perf.device.spans import Spans
from cannsim_perf.dtypes import Shape
from cannsim_perf.lang.graph import Node, Storage, Window


def footprints(nodes: list[Node]) -> list[Footprint]:
    accesses: dict[Storage, list[tuple[Window, bool]]] = {}
    for node in nodes:
        for each in node.inputs:
            if isinstance(each, Window):
                accesses.setdefault(each.storage, []).append((each, False))
        if node.target is not None:
            accesses.setdefault(node.target.storage, []).append((node.target, True))
    return [_footprint(storage, windows) for storage, windows in accesses.items()]


def _footprint(storage: Storage, accesses: list[tuple[Window, bool]]) -> Footprint:
    reads = writes = exposed = Spans.range(0, 0)
    start = 0
    # Consecutive accesses of one direction are taken together.
    for end in range(1, len(accesses) + 1):
        if end == len(accesses) or accesses[end][1] != accesses[start][1]:
            spans = spans_of(window for window, _ in accesses[start:end])
            if accesses[start][1]:
                writes = writes.union(spans)
            else:
                reads, exposed = reads.union(spans), exposed.union(spans.minus(writes))
            start = end
    return Footprint(storage.index, storage.name, reads, reads.minus(exposed), writes)


def spans_of(windows: Iterable[Window]) -> Spans:
    runs: dict[tuple[Shape, Shape], Runs] = {}
    regions = []
    for window in windows:
        size, key = window.dtype.itemsize, (window.shape, window.strides)
        if key not in runs:
            runs[key] = Operand(0, 0, window.shape, tuple(s * size for s in window.strides), window.dtype).runs()
        regions.append((window.offset * size, runs[key]))
    return Spans.of(regions)
