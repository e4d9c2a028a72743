"""The figures that calibration may fit, and the range in which each is physically plausible."""

from typing import NamedTuple

from hwmodels.chip import Chip
from hwmodels.figures import FIGURES


class Bounds(NamedTuple):
    low: float
    high: float


_CORE_GB_S = Bounds(30, 500)
BOUNDS = {
    "launch.kernel_start_us": Bounds(0.5, 10),
    "launch.cube_setup_us": Bounds(0, 10),
    "launch.rows_setup_us": Bounds(0, 15),
    "launch.phase_setup_us": Bounds(0, 10),
    "hbm.bandwidth_gb_s": Bounds(200, 8000),
    "hbm.efficiency": Bounds(0.4, 1),
    "hbm.core_rate_gb_s": _CORE_GB_S,
    "l2.bandwidth_gb_s": Bounds(1000, 12_000),
    "l2.write_gb_s": Bounds(1000, 12_000),
    "l2.fill_cost": Bounds(0, 2),
    "l2.safe_share": Bounds(0.5, 1),
    **{f"{path}.rate_gb_s": _CORE_GB_S for path in ("gm_to_l1", "gm_to_ub", "ub_to_gm", "l0c_to_gm")},
    "fix.unaligned_gb_s": Bounds(10, 300),
    "gm.ragged_burst_ns": Bounds(0, 100),
    "gm.bank_conflict_share": Bounds(0, 2),
    "vector.reduce_cycles": Bounds(1, 16),
    "vector.fused_share": Bounds(0.25, 1),
    "hccl.aiv_flag_ns": Bounds(0, 1000),
    "hccl.aiv_window_kib": Bounds(4, 192),
    "hccl.aicpu_expand_us": Bounds(0, 300),
    "hccl.aicpu_round_us": Bounds(0, 30),
    "hccl.reduce_efficiency": Bounds(0.4, 1),
    "hccl.copy_gb_s": Bounds(100, 4000),
    "moe.start_us": Bounds(0, 50),
    "moe.slot_ns": Bounds(0, 5000),
    "moe.row_ns": Bounds(0, 5000),
}
for _engine, _start_us, _step_us in (("host", 50, 30), ("aicpu", 100, 30), ("aiv", 10, 5), ("ccu", 10, 5)):
    BOUNDS |= {f"hccl.{_engine}_start_us": Bounds(0, _start_us), f"hccl.{_engine}_step_us": Bounds(0, _step_us)}
for _level in ("card", "node", "super_node", "cluster"):
    BOUNDS[f"links.{_level}_gb_s"] = Bounds(5, 1000)
    BOUNDS[f"links.{_level}_efficiency"] = Bounds(0.3, 1)
    BOUNDS[f"links.{_level}_latency_us"] = Bounds(0, 10)


def fittable(chip: Chip) -> list[str]:
    """Never a `spec` figure. Of a rate and its efficiency, which no latency tells apart, the rate unless it is one."""
    keys = [key for key in BOUNDS if key in chip and chip.figures[key].status != "spec"]
    rates = {key.replace("bandwidth_gb_s", "efficiency").replace("gb_s", "efficiency") for key in keys if "gb_s" in key}
    return [key for key in keys if key not in rates]


def bounds_of(chip: Chip, key: str) -> Bounds:
    """They include the chip's own value. A figure that is not listed may move by a factor of four."""
    value = chip.figures[key].value
    low, high = BOUNDS.get(key, (value / 4, min(4 * value or 1, FIGURES[key].most)))
    return Bounds(min(low, value), max(high, value))


def is_rate(key: str) -> bool:
    """Whether time goes with the figure's reciprocal."""
    return key.endswith(("_gb_s", "efficiency", "_per_cycle", "_mhz", "_kib", "_mib", "safe_share"))
