"""Writes a trace as Chrome trace events, which Perfetto opens: a process per group, a thread per lane."""

import json
from pathlib import Path

from cannsim_perf.report.thinning import thinned
from cannsim_perf.trace import PS_PER_US, Trace

_MOST_FLOWS = 10_000  # In a trace that is thinned.


def write_chrome_trace(trace: Trace, path: Path) -> str | None:
    """Returns a notice if it had to be thinned."""
    tracks, labels, notice = thinned(trace)
    # Events are formatted by hand: there may be millions, and only their times differ.
    heads = [
        json.dumps(
            {"ph": "X", "name": name, "cat": kind} | ({"args": {"operands": detail}} if detail else {}),
            separators=(",", ":"),
        )[:-1]
        for name, kind, detail in labels
    ]
    origin = trace.origin_ps
    processes: dict[tuple[int, str], int] = {}
    places: dict[int, str] = {}
    with path.open("w", encoding="utf-8") as file:
        other = json.dumps({"format": 1} | ({"thinned": notice} if notice else {}))
        file.write(f'{{"displayTimeUnit":"ns","otherData":{other},"traceEvents":[\n')
        for tid, track in enumerate(tracks, 1):
            is_new = (track.rank, track.group) not in processes
            pid = processes.setdefault((track.rank, track.group), len(processes) + 1)
            names = _naming("thread", track.name, tid, f'"pid":{pid},"tid":{tid}')
            if is_new:
                names = _naming("process", f"rank {track.rank} {track.group}", pid, f'"pid":{pid}') + names
            file.write((",\n" if tid > 1 else "") + ",\n".join(names))
            place = f',"pid":{pid},"tid":{tid},"ts":'
            file.writelines(
                f',\n{heads[label]}{place}{(start - origin) / PS_PER_US},"dur":{(end - start) / PS_PER_US}}}'
                for start, end, label in zip(track.start_ps, track.end_ps, track.label, strict=True)
            )
            places[track.number] = place
        for number, (call, task) in enumerate(
            () if notice and len(trace.launches()) > _MOST_FLOWS else trace.launches()
        ):
            for phase, (track, start) in (('"s"', call), ('"f","bp":"e"', task)):
                file.write(
                    f',\n{{"ph":{phase},"name":"launch","cat":"HostToDevice","id":{number}{places[track.number]}'
                    f"{(start - origin) / PS_PER_US}}}"
                )
        file.write("\n]}\n")
    return notice


def _naming(what: str, name: str, order: int, ids: str) -> list[str]:
    return [
        f'{{"ph":"M","name":"{what}_name",{ids},"args":{{"name":{json.dumps(name)}}}}}',
        f'{{"ph":"M","name":"{what}_sort_index",{ids},"args":{{"sort_index":{order}}}}}',
    ]
