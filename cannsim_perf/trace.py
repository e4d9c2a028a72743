"""What happened when, in columns. Times are integer picoseconds."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

PS_PER_US = 1_000_000
PIPES = ("M", "V", "S", "MTE1", "MTE2", "MTE3", "FIX")
NOBODY = -1


class Label(NamedTuple):
    """`kind` is a pipe's name for an instruction, and otherwise what sort of call or task it is."""

    name: str
    kind: str
    detail: str = ""


def _column() -> "array[int]":
    return array("q")


@dataclass
class Track:
    """One lane of the timeline. Its events do not overlap and are in time order.

    `wait_ps` is how long an event stood waiting for another track before it began, and `cause` is
    that track's number. `task` numbers the stream task that the event is part of.
    """

    number: int
    rank: int
    group: str
    name: str
    core: int | None = None
    start_ps: "array[int]" = field(default_factory=_column)
    end_ps: "array[int]" = field(default_factory=_column)
    wait_ps: "array[int]" = field(default_factory=_column)
    cause: "array[int]" = field(default_factory=_column)
    label: "array[int]" = field(default_factory=_column)
    task: "array[int]" = field(default_factory=_column)

    def add(self, start_ps: int, end_ps: int, label: int, task: int = NOBODY, wait_ps: int = 0) -> None:
        self.start_ps.append(start_ps)
        self.end_ps.append(end_ps)
        self.wait_ps.append(wait_ps)
        self.cause.append(NOBODY)
        self.label.append(label)
        self.task.append(task)

    def clear(self) -> None:
        for column in (self.start_ps, self.end_ps, self.wait_ps, self.cause, self.label, self.task):
            del column[:]


class Fold(NamedTuple):
    """A stretch of a rank's time that was worked out, not simulated event by event."""

    rank: int
    start_ps: int
    end_ps: int
    what: str


class Trace:
    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.labels: list[Label] = []
        self.folds: list[Fold] = []
        self.complete = True  # Otherwise events are dropped once they are added up.
        self.origin_ps = 0  # The first submission, which reports show as time zero.
        self._track_numbers: dict[tuple[int, str, str], int] = {}
        self._label_numbers: dict[Label, int] = {}

    def track(self, rank: int, group: str, name: str, core: int | None = None) -> Track:
        number = self._track_numbers.setdefault((rank, group, name), len(self.tracks))
        if number == len(self.tracks):
            self.tracks.append(Track(number, rank, group, name, core))
        return self.tracks[number]

    def label(self, name: str, kind: str, detail: str = "") -> int:
        label = Label(name, kind, detail)
        number = self._label_numbers.setdefault(label, len(self.labels))
        if number == len(self.labels):
            self.labels.append(label)
        return number

    def fold(self, rank: int, start_ps: int, end_ps: int, what: str) -> None:
        if self.complete:
            self.folds.append(Fold(rank, start_ps, end_ps, what))

    def launches(self) -> list[tuple[tuple[Track, int], tuple[Track, int]]]:
        """Each task on a stream with the host's call that submitted it, as tracks and times within both."""
        calls = {
            task: (track, (start + end) // 2)
            for track in self.tracks
            if track.group == "host"
            for start, end, task in zip(track.start_ps, track.end_ps, track.task, strict=True)
        }
        return [
            (calls[task], (track, start))
            for track in self.tracks
            if track.group == "streams"
            for start, task in zip(track.start_ps, track.task, strict=True)
        ]

    def ordered_tracks(self) -> list[Track]:
        """The tracks that have events, as a timeline lists them: host, streams, AICPU, then cores."""

        def place(track: Track) -> tuple[int, int, int, str, int]:
            if track.core is None:
                lane = int(track.name.split()[-1]) if track.group == "AICPU" else track.number
                return track.rank, _GROUP_ORDER.index(track.group), 0, "", lane
            role, pipe = track.name.split()
            return track.rank, len(_GROUP_ORDER), track.core, role, _DATAFLOW_ORDER.index(pipe)

        return sorted((track for track in self.tracks if track.start_ps), key=place)


_GROUP_ORDER = ("host", "streams", "parts", "links", "AICPU")
_DATAFLOW_ORDER = ("S", "MTE2", "MTE1", "M", "FIX", "V", "MTE3", "HCCL")
