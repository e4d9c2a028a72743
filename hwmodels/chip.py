"""A chip: figures by key, each with its unit, source and status."""

from collections.abc import Mapping
from dataclasses import dataclass

from hwmodels.errors import InputError, suggest
from hwmodels.figures import FIGURES

STATUSES = ("spec", "measured", "fitted", "assumed")
FAMILIES = ("a2", "a3", "a5")


@dataclass(frozen=True)
class Figure:
    value: float
    unit: str
    source: str
    status: str


class Chip:
    """Figures by dotted key, such as ``chip["hbm.bandwidth_gb_s"]``. Get one from `load_chip`."""

    def __init__(
        self, name: str, soc_name: str, family: str, figures: Mapping[str, Figure], sources: Mapping[str, str]
    ) -> None:
        self.name = name
        self.soc_name = soc_name
        self.family = family  # Decides the usual topology, and which of HCCL's rules apply.
        self.figures = {key: figures[key] for key in FIGURES if key in figures}
        self.sources = dict(sources)
        self._read: set[str] = set()
        own = {"a3": ("links.card", "links.super_node"), "a5": ("hccl.ccu",)}.get(family, ())
        for key in (key for key in FIGURES if key.startswith(own) and key not in figures):
            raise InputError(f"chip {name}: the family {family} also needs {key}")
        for path in sorted({key.partition(".")[0] for key in figures if "_to_" in key}):
            if lacking := [key for key in FIGURES if key.startswith(f"{path}.") and key not in figures]:
                raise InputError(f"chip {name}: the path {path} also needs {lacking[0]}")

    def __repr__(self) -> str:
        return f"<Chip {self.name}>"

    def __contains__(self, key: str) -> bool:
        return key in self.figures

    def __getitem__(self, key: str) -> float:
        self._read.add(key)
        return self.figures[key].value

    def changed(self, values: Mapping[str, object]) -> "Chip":
        """A copy with other values, which count as assumed. Each is a number or text such as `2 TB/s`."""
        figures = dict(self.figures)
        for key, given in values.items():
            if key not in FIGURES:
                raise InputError(f"chip.{key}: no such figure; {suggest(key, FIGURES)}")
            try:
                figures[key] = Figure(FIGURES[key].check(given), FIGURES[key].unit, "setting", "assumed")
            except ValueError as error:
                raise InputError(f"chip.{key}: {error}") from None
        return Chip(self.name, self.soc_name, self.family, figures, self.sources)


def figures_read(chip: Chip) -> frozenset[str]:
    """The keys that have been read from this very object."""
    return frozenset(chip._read)


def assumed_figures_read(chip: Chip) -> list[str]:
    return [key for key, figure in chip.figures.items() if figure.status == "assumed" and key in chip._read]


def time_ps(chip: Chip, key: str) -> int:
    """A time or cycle figure in picoseconds."""
    unit = FIGURES[key].unit
    if unit == "cycles":
        return cycles_ps(chip, chip[key])
    return round(chip[key] * {"ns": 1e3, "us": 1e6}[unit])


def cycles_ps(chip: Chip, cycles: float) -> int:
    return round(cycles * 1e6 / chip["cores.clock_mhz"])


def bytes_per_ps(chip: Chip, key: str) -> float:
    """A figure in GB/s as bytes per picosecond."""
    return chip[key] / 1e3


def buffer_bytes(chip: Chip, buffer: str) -> int:
    """The capacity of L1, L0A, L0B, L0C, BT or one UB."""
    return int(chip[f"buffers.{buffer.lower()}_kib"]) << 10
