"""What all pictures share: names stay plain text, and equal input gives equal files."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from cannsim_perf.report.folder import MAKER
from cannsim_perf.report.progress import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "WenQuanYi Zen Hei")


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *[name for name in _CHINESE_FONTS if name in installed][:1], "sans-serif"]


@contextmanager
def drawing() -> Iterator[None]:
    """Also a decorator. Names are the user's: a dollar sign is no formula, and a missing glyph is no error."""
    settings: Any = {"text.parse_math": False, "font.family": _fonts(), "svg.fonttype": "none", "svg.hashsalt": MAKER}
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def shortened(name: str, most: int = 32) -> str:
    """For a label. A legend would drop one that starts with an underscore, and SVG has no control characters."""
    name = printable(name)
    return " " * name.startswith("_") + (name if len(name) <= most else name[: most - 3] + "...")


@drawing()
def as_bytes(figure: Figure, kind: str) -> bytes:
    """`kind` is png or svg."""
    metadata = {"Software": MAKER} if kind == "png" else {"Creator": MAKER, "Date": None}
    figure.savefig(buffer := io.BytesIO(), dpi=100, format=kind, metadata=metadata)
    return buffer.getvalue()


def save(figure: Figure, path: Path) -> Path:
    path.write_bytes(as_bytes(figure, path.suffix[1:].lower()))
    return path
