"""Writes CSV files whose cells a spreadsheet takes as they are."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_FORMULA = re.compile(r"\s*(?![-+]?[\d.,]*([eE][-+]?\d+)?\s*$)[-+=@]")


def plain_cell(value: object) -> object:
    """Text that a spreadsheet would evaluate gets an apostrophe in front."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(map(plain_cell, header))
        writer.writerows(map(plain_cell, row) for row in rows)
