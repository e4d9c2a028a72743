"""`run`, `compare` and `check`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cannsim_perf.errors import InputError
from cannsim_perf.report import files
from cannsim_perf.report.analysis.verdict import difference
from cannsim_perf.report.progress import progress_line
from cannsim_perf.result import Comparison, Result, variant_name
from cannsim_perf.scenario.load import load_scenario
from cannsim_perf.scenario.model import Scenario
from cannsim_perf.scenario.play import Player
from cannsim_perf.scenario.reuse import Reuse
from cannsim_perf.scenario.schema import Options

PathLike = str | os.PathLike[str]


def run(
    scenario: PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    data: bool = True,
    verify: bool = True,
    full: bool = False,
    trace: bool = True,
    out: PathLike | None = None,
    plots: bool = True,
    save_outputs: bool = False,
    progress: bool = False,
) -> Result:
    """Simulate a scenario, given by path or shipped name. `settings` are as `--set` takes them.

    Files are written only if `out` names a folder. A mismatch is reported in the result's `faults`.
    Raises InputError on bad input, and Deadlock if the simulation is stuck.
    """
    loaded = load_scenario(scenario, settings or {})
    _check_output(out, data, save_outputs)
    result = _play(Player(loaded, data, verify, full, trace), loaded.name, progress)
    if out is not None:
        result.files = files.write_run(result, Path(out), plots, save_outputs)
    return result


def compare(
    scenario: PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    data: bool = True,
    verify: bool = True,
    full: bool = False,
    trace: bool = True,
    out: PathLike | None = None,
    plots: bool = True,
    save_outputs: bool = False,
    progress: bool = False,
    arguments: Sequence[str] = (),
) -> Comparison:
    """Run a scenario once for each value of one key: by default ``vary={"dual_dst": ["off", "on"]}``.

    A path that ends in .py is a program, which is run as by `exec`, with its `arguments`.
    """
    vary = {"dual_dst": ["off", "on"]} if vary is None else vary
    if len(vary) != 1:
        raise InputError(f"compare varies one key, and {len(vary)} were given")
    ((key, choices),) = vary.items()
    if isinstance(choices, str) or len(choices) < 2:
        raise InputError(f"compare needs a list of at least two values of {key}, found {choices!r}")
    if key in (settings or {}):
        raise InputError(f"{key} is both set and varied; drop the setting, or vary another key")
    each_settings = [{**(settings or {}), key: choice} for choice in choices]
    if os.fspath(scenario).lower().endswith(".py"):
        from cannsim_perf.study.variant import run_variant

        if save_outputs:
            raise InputError("a program has no outputs to save; it writes its own")
        _check_output(out, data, save_outputs)
        runs = [
            run_variant([os.fspath(scenario), *arguments], each, data=data, full=full, trace=trace)
            for each in each_settings
        ]
    else:
        if arguments:
            raise InputError(f"found the arguments {' '.join(arguments)}, which only a .py program takes")
        variants = [load_scenario(scenario, each) for each in each_settings]
        _check_output(out, data, save_outputs)
        reuse = Reuse(variants[0]) if key in Options.model_fields else None
        runs = [
            _play(Player(each, data, verify, full, trace, reuse), f"{key}={each.settings[key]}", progress)
            for each in variants
        ]
    comparison = Comparison(key=key, runs=runs)
    names = [variant_name(key, each) for each in runs]
    for name, other in zip(names[1:], runs[1:], strict=True):
        comparison.differences += difference(runs[0], other, name)
    if out is not None:
        comparison.files = files.write_comparison(comparison, names, Path(out), plots, save_outputs)
    return comparison


def check(scenario: PathLike, settings: Mapping[str, Any]) -> Scenario:
    """Do all that comes before simulating. This runs the Python files that the scenario names."""
    loaded = load_scenario(scenario, settings)
    Player(loaded, data=False, verify=False)
    return loaded


def _check_output(out: PathLike | None, data: bool, save_outputs: bool) -> None:
    if save_outputs and (out is None or not data):
        raise InputError("saving outputs needs data to be computed, and a folder to write to")
    if out is not None:
        files.check_folder(Path(out))


def _play(player: Player, title: str, progress: bool) -> Result:
    if not progress:
        return player.play()
    with progress_line(title) as show:
        player.runtime.show_progress(show)
        return player.play()
