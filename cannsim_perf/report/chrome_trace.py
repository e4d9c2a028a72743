"""Writes a trace as Chrome trace events, which Perfetto opens: a process per group, a thread per lane."""

import json
from pathlib import Path
from typing import Any

from cannsim_perf.trace import PS_PER_US, Trace


def write_chrome_trace(trace: Trace, path: Path) -> None:
    # Events are formatted by hand: there may be millions, and only their times differ.
    heads = [
        json.dumps(
            {"ph": "X", "name": name, "cat": kind} | ({"args": {"operands": detail}} if detail else {}),
            separators=(",", ":"),
        )[:-1]
        for name, kind, detail in trace.labels
    ]
    origin = trace.origin_ps
    processes: dict[tuple[int, str], int] = {}
    places: dict[int, str] = {}
    with path.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit":"ns","otherData":{"format":1},"traceEvents":[\n')
        for tid, track in enumerate(trace.ordered_tracks(), 1):
            is_new = (track.rank, track.group) not in processes
            pid = processes.setdefault((track.rank, track.group), len(processes) + 1)
            names = _naming("thread", track.name, tid, pid=pid, tid=tid)
            if is_new:
                names = _naming("process", f"rank {track.rank} {track.group}", pid, pid=pid) + names
            file.write((",\n" if tid > 1 else "") + ",\n".join(names))
            place = f',"pid":{pid},"tid":{tid},"ts":'
            file.writelines(
                f',\n{heads[label]}{place}{(start - origin) / PS_PER_US},"dur":{(end - start) / PS_PER_US}}}'
                for start, end, label in zip(track.start_ps, track.end_ps, track.label, strict=True)
            )
            places[track.number] = place
        for number, (call, task) in enumerate(trace.launches()):
            for phase, (track, start) in (('"s"', call), ('"f","bp":"e"', task)):
                file.write(
                    f',\n{{"ph":{phase},"name":"launch","cat":"HostToDevice","id":{number}{places[track.number]}'
                    f"{(start - origin) / PS_PER_US}}}"
                )
        file.write("\n]}\n")


def _naming(what: str, name: str, order: int, **ids: Any) -> list[str]:
    return [
        json.dumps({"ph": "M", "name": f"{what}_name", **ids, "args": {"name": name}}),
        json.dumps({"ph": "M", "name": f"{what}_sort_index", **ids, "args": {"sort_index": order}}),
    ]
