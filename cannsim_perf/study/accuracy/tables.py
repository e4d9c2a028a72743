"""A table of measurements, as cases on chips."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from cannsim_perf.errors import InputError, suggest
from cannsim_perf.study.accuracy import columns, msprof
from cannsim_perf.study.accuracy.cases import METHODS, Case
from cannsim_perf.study.accuracy.sheets import Line, Sheet, read_sheet
from hwmodels.chip import Chip
from hwmodels.chipfile import load_chip

ADDED_COLUMNS = ("predicted_us", "not_simulated")


@dataclass
class Row:
    """It has a `case` and a `chip`, or else the `reason` why it cannot be simulated."""

    where: str
    line: Line
    op: str = ""
    case: Case | None = None
    chip: Chip | None = None
    measured_us: float | None = None
    reason: str | None = None


@dataclass
class Table:
    sheet: Sheet
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_table(path: Path, chip: Chip | None, method: str | None) -> Table:
    """`chip` stands in for that of the rows with its SoC, or for all if none has it. `method` is for rows without."""
    sheet = read_sheet(path, {*columns.COLUMNS, *msprof.COLUMNS})
    table, keys, profile = Table(sheet), sheet.keys, msprof.is_profile(sheet.keys)
    _check_method(method or METHODS[0], "--method")
    if not profile:
        if "op" not in keys:
            raise InputError(f"{path}: found the columns {', '.join(sheet.header)}, needs op, or a profile's OP Type")
        for name, key in zip(sheet.header, keys, strict=True):
            if key and key not in (*columns.COLUMNS, *ADDED_COLUMNS):
                hint = suggest(key, columns.COLUMNS)
                table.notes.append(f"the column {name} is not read" + f"; {hint}" * hint.startswith("did"))
    if "chip" not in keys and chip is None:
        raise InputError(f"{path}: the table does not name its chip; give --chip")
    named = cache(lambda name: load_chip(name, path.parent))
    for line in sheet.lines:
        row = Row(f"{path}:{line.number}", line, chip=None if "chip" in keys else chip)
        table.rows.append(row)
        texts = {key: cell.strip() for key, cell in zip(keys, line.cells, strict=False) if cell.strip()}
        try:
            if len(line.cells) < len(keys) - keys.count("") or any(cell.strip() for cell in line.cells[len(keys) :]):
                raise InputError(f"found {len(line.cells)} cells, needs {len(keys)} as in the header")
            _fill(row, columns.Cells(texts, sheet.plain_number), profile, method)
            if row.chip is None:
                row.chip = _chip_of(texts, named, chip)
        except InputError as error:
            row.case, row.reason = None, str(error)
    if chip is not None:
        _stand_in(table, chip)
    return table


def _chip_of(texts: Mapping[str, str], named: Any, given: Chip | None) -> Chip:
    try:
        if "chip" not in texts:
            raise InputError("chip: found nothing; name one, or give --chip")
        found: Chip = named(texts["chip"])
    except InputError:
        if given is None:
            raise
        return given
    return found


def _fill(row: Row, cells: columns.Cells, profile: bool, method: str | None) -> None:
    row.op = msprof.type_of(cells) if profile else cells.text("op")
    for key in msprof.DURATION_KEYS:
        if cells.get(key, "N/A").upper() not in ("N/A", "NA", "NAN", "-"):
            row.measured_us = cells.number(key, "us")
    row.case = msprof.case_of(cells, method or "profile") if profile else columns.case_of(cells, method or "cold")
    row.op = row.op if profile else row.case.op.replace("all_to_all_v", "all_to_all")
    _check_method(row.case.method or METHODS[0], "method")


def _check_method(method: str, key: str) -> None:
    if method not in METHODS:
        raise InputError(f"{key}: found '{method}', needs one of {', '.join(METHODS)}")


def _stand_in(table: Table, chip: Chip) -> None:
    rows = [row for row in table.rows if row.chip is not None]
    alike = [row for row in rows if row.chip and row.chip.soc_name == chip.soc_name]
    if not alike and rows:
        names = ", ".join(dict.fromkeys(row.chip.name for row in rows if row.chip))
        table.notes.append(f"the rows are of {names}, and are simulated on {chip.name}")
    for row in alike or rows:
        row.chip = chip
