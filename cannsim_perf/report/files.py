"""Writes a run's files. They are made aside and moved into place only when all are complete."""

import csv
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from cannsim_perf.errors import InputError
from cannsim_perf.report.chrome_trace import write_chrome_trace
from cannsim_perf.result import BandwidthRow, Comparison, Result, to_json

# Lists what the last run wrote, so that the next removes its leftovers and nothing else.
_MANIFEST = ".cannsim-perf-files"
PICTURE_MARK = {"Software": "cannsim-perf"}


def check_folder(out: Path) -> None:
    """Fail before a long run, not after it."""
    existing = next(path for path in (out, *out.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"cannot write to {out}: {existing} is not a writable folder")


def check_file(out: Path, suffixes: tuple[str, ...]) -> None:
    if out.is_dir() or out.suffix.lower() not in suffixes:
        raise InputError(f"-o: found {'the folder ' * out.is_dir()}{out}, needs a file that ends in {suffixes[0]}")
    check_folder(out.parent)


def write_run(result: Result, out: Path, plots: bool, save_outputs: bool) -> list[Path]:
    with _staged(out) as (stage, written):
        _write_run(result, stage, plots, save_outputs)
    return written


def write_comparison(
    comparison: Comparison, names: list[str], out: Path, plots: bool, save_outputs: bool
) -> list[Path]:
    with _staged(out) as (stage, written):
        if plots and comparison.runs[0]._trace.complete:
            from cannsim_perf.report.timeline import plot_comparison  # Matplotlib is slow to import.

            plot_comparison(comparison, stage / "timeline.png")
        for name, result in zip(names, comparison.runs, strict=True):
            _write_run(result, _unused(stage, name, ""), plots, save_outputs)
        (stage / "compare.json").write_text(to_json(comparison), encoding="utf-8")
    return written


def write_bandwidths(rows: list[BandwidthRow], title: str, out: Path, plots: bool) -> list[Path]:
    with _staged(out) as (stage, written):
        with (stage / "hccl_test.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([BandwidthRow._fields, *rows])
        if plots:
            from cannsim_perf.report.bandwidth import plot_bandwidth

            plot_bandwidth(rows, title, stage / "bandwidth.png")
    return written


def write_file(out: Path, write: Callable[[Path], object]) -> Path:
    """One file by itself. `write` is given a path beside it."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".cannsim-perf-", dir=out.parent) as folder:
            write(Path(folder, out.name))
            os.replace(Path(folder, out.name), out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None
    return out


def is_our_picture(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b"Software\0" + PICTURE_MARK["Software"].encode() in file.read(512)
    return False


def _unused(folder: Path, name: str, suffix: str) -> Path:
    """A new path for something that the user named."""
    safe = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", name)[:120]
    path, copy = folder / (safe + suffix), 1
    while path.exists():
        copy += 1
        path = folder / f"{safe}~{copy}{suffix}"
    return path


def _write_run(result: Result, folder: Path, plots: bool, save_outputs: bool) -> None:
    folder.mkdir(exist_ok=True)
    if result._trace.complete and (notice := write_chrome_trace(result._trace, folder / "trace.json")):
        result.notes = list(dict.fromkeys([*result.notes, notice]))
    (folder / "result.json").write_text(to_json(result), encoding="utf-8")
    if plots and result._trace.complete:
        from cannsim_perf.report.timeline import plot_run

        plot_run(result, folder / "timeline.png")
    if plots and result.moe:
        from cannsim_perf.report.moe import plot_moe

        plot_moe(result.moe, folder / "moe.png")
    if save_outputs:
        (folder / "outputs").mkdir()
        for name, array in result.outputs.items():
            native = array.dtype.type.__module__ == "numpy"
            np.save(_unused(folder / "outputs", name, ".npy"), array if native else array.astype(np.float32))


@contextmanager
def _staged(out: Path) -> Iterator[tuple[Path, list[Path]]]:
    written: list[Path] = []
    try:
        out.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".cannsim-perf-", dir=out))
        try:
            yield stage, written
            written += _move_in(stage, out)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror or error}") from None


def _move_in(stage: Path, out: Path) -> list[Path]:
    names = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
    names.sort(key=lambda name: (len(name.parts), name))
    manifest = out / _MANIFEST
    earlier = manifest.read_text("utf-8", errors="replace").splitlines() if manifest.exists() else []
    (stage / _MANIFEST).write_text("".join(f"{name.as_posix()}\n" for name in names), encoding="utf-8")
    for name in (*names, Path(_MANIFEST)):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(stage / name, out / name)
    for stale in {Path(line) for line in earlier if line} - set(names):
        if (out / stale).resolve().is_relative_to(out.resolve()):
            with suppress(OSError):  # Already gone, or its folder holds other files.
                (out / stale).unlink()
                for parent in stale.parents[:-1]:
                    (out / parent).rmdir()
    return [out / name for name in names]
