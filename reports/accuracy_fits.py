"""Fits the shipped chips, and predicts every measurement with figures that were fitted without it."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy_data import Measured, time_job

from cannsim_perf.study import pool
from cannsim_perf.study.accuracy.calibrate import folds_of, rounded
from cannsim_perf.study.accuracy.fitting import Fit, Observation
from cannsim_perf.study.accuracy.methods import Job, Timing
from hwmodels import Chip, load_chip
from hwmodels.chipfile import lineage
from hwmodels.figures import FIGURES

_ROWS = "launch.rows_setup_us gm.ragged_burst_ns vector.reduce_cycles gm_to_ub.rate_gb_s ub_to_gm.rate_gb_s"
_PRODUCTS = """launch.cube_setup_us launch.phase_setup_us hbm.bandwidth_gb_s hbm.core_rate_gb_s l2.bandwidth_gb_s
    l2.fill_cost l2.safe_share gm_to_l1.rate_gb_s l0c_to_gm.rate_gb_s gm.bank_conflict_share"""
_COLLECTIVES = """links.card_efficiency links.card_latency_us links.node_efficiency links.node_latency_us
    links.super_node_gb_s links.super_node_latency_us hccl.aicpu_start_us hccl.aicpu_step_us hccl.aicpu_expand_us
    hccl.aicpu_round_us hccl.aiv_start_us hccl.aiv_step_us hccl.aiv_flag_ns hccl.aiv_window_kib
    hccl.reduce_efficiency"""
# In this order, each on top of those before: a table, a chip, the figures, and the effort.
FITS = (
    ("matmul", "910B2", _PRODUCTS, 28e6),
    ("vector", "910B2", _ROWS, 7e6),
    ("collectives", "910C", _COLLECTIVES, 12e6),
    ("moe", "910C", "moe.start_us moe.slot_ns", 12e6),
    ("vector", "950PR", "launch.rows_setup_us gm.ragged_burst_ns hbm.efficiency vector.fused_share", 3e6),
    ("small", "950PR", "launch.cube_setup_us l0c_to_gm.rate_gb_s fix.unaligned_gb_s gm_to_l1.rate_gb_s", 12e6),
    ("moe", "950PR", "moe.start_us links.node_gb_s", 12e6),
)


class Checked(NamedTuple):
    measured: Measured
    predicted_us: float


def _times(rows: list[Measured], chips: list[Chip], title: str) -> list[Timing]:
    timings = []
    for answer in pool.run_all(time_job, [Job(r.case, [c]) for r, c in zip(rows, chips, strict=True)], None, title):
        if isinstance(answer, str):
            raise SystemExit(answer)
        timings.append(answer[0])
    return timings


def cross_validate(rows: list[Measured], keys: list[str], effort: float, refit: bool) -> list[Checked]:
    """A fold's figures are solved from the other folds' rows, by the slopes of the fit to all."""
    chip, title = load_chip(rows[0].chip), f"{rows[0].table} on {rows[0].chip}"
    timings = _times(rows, [chip] * len(rows), title)
    observations = [Observation(r.case, r.duration_us, t) for r, t in zip(rows, timings, strict=True)]
    fit = Fit(chip, keys, observations, None, effort, time_job)
    solution = fit.run()
    values = fit.values(solution.variables)
    for at, key in enumerate(keys):
        doubt = f"{values[key]:.4g} within {solution.doubts[at]:.0%}" if at in solution.doubts else "undetermined"
        print(f"{title}, {len(fit.sample)} rows: {key} {chip[key]:g}, now {doubt}", flush=True)
        if refit and at in solution.doubts:
            _rewrite(chip.name, key, rounded(values[key]))
    units = list(dict.fromkeys(str(row.cells) for row in rows))
    fold_of = dict(zip(units, folds_of(len(units)) if len(units) > 10 else range(len(units)), strict=True))
    folds = np.array([fold_of[str(row.cells)] for row in rows])
    chips = {fold: chip.changed(fit.values(fit.solve(folds[fit.sample] != fold).variables)) for fold in set(folds)}
    timings = _times(rows, [chips[fold] for fold in folds], f"{title}, held out")
    return [Checked(row, each.duration_us) for row, each in zip(rows, timings, strict=True)]


def check_all(measured: list[Measured], refit: bool) -> list[Checked]:
    checked = []
    for table, chip, keys, effort in FITS:
        checked += cross_validate([r for r in measured if r[:2] == (table, chip)], keys.split(), effort, refit)
    return checked + check_unfitted(measured)


def check_unfitted(measured: list[Measured]) -> list[Checked]:
    rows = [row for row in measured if row[:2] not in {each[:2] for each in FITS}]
    timings = _times(rows, [load_chip(row.chip) for row in rows], "rows that nothing is fitted to")
    return [Checked(row, each.duration_us) for row, each in zip(rows, timings, strict=True)]


def _rewrite(chip: str, key: str, value: float) -> None:
    """In the nearest file that gives the figure."""
    group, name = key.split(".")
    entry = f"{{value: {value:g}, unit: {FIGURES[key].unit}, source: FIT ({chip}), status: fitted}}"
    path: Path
    for path in reversed(lineage(chip)):
        text, count = re.subn(rf"(?m)(^{group}:\n(?:  .*\n)*?  {name}: ).*", rf"\g<1>{entry}", path.read_text("utf-8"))
        if count and path.stem != "common":
            path.write_text(text, "utf-8")
            return
    raise SystemExit(f"give {key} a line in the file of {chip} or of its family")
