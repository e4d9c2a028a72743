"""`tune`: searches tile sizes on timing alone, and checks the winner with data."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cannsim_perf.errors import Fault, InputError
from cannsim_perf.ops.operator import AUTO
from cannsim_perf.report import files
from cannsim_perf.report.folder import check_folder
from cannsim_perf.result import Result, Tuning, setting_text
from cannsim_perf.scenario.load import load_scenario
from cannsim_perf.scenario.model import Scenario
from cannsim_perf.scenario.play import Player
from cannsim_perf.scenario.ranges import expand
from cannsim_perf.scenario.room import check_room
from cannsim_perf.scenario.settings import check_key, plain_value
from cannsim_perf.study import pool
from cannsim_perf.study.failures import reason_of
from cannsim_perf.study.knobs import Knob, find_knobs

PathLike = str | os.PathLike[str]
Tiling = dict[str, Any]  # The settings that differ from the given ones.

DEFAULT_BUDGET = 400
_MOST_AT_ONCE = 64  # Combinations of a step's knobs, up to which all are tried.
_MOST_GROWTH, _LEAST_LIMIT = 8, 20_000  # A tiling with many times the instructions of the best so far is not timed.
_MOST_CHECKS = 8
_AGREEMENT = 0.01  # With the given tiling's outputs, of an element's size plus the mean size.


class _Trial(NamedTuple):
    latency_us: float = math.inf
    kernel_us: float = math.inf
    instructions: int = 0
    reason: str | None = None


class _Job(NamedTuple):
    scenario: PathLike
    settings: dict[str, Any]
    full: bool
    shapes: dict[str, tuple[int, ...]]
    warnings: list[str]
    most_instructions: int = 0


def tune(
    scenario: PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, Any] | None = None,
    steps: Sequence[str] = (),
    budget: int = DEFAULT_BUDGET,
    jobs: int | None = None,
    verify: bool = True,
    full: bool = False,
    out: PathLike | None = None,
    progress: bool = False,
) -> Tuning:
    """Search the tiles of a scenario's `steps` (by default all), or else the keys and values of `vary`.

    At most `budget` tilings are timed. The winner is never slower than the given tiling or the automatic one.
    """
    settings = dict(settings or {})
    if budget < 2 or (vary and steps):
        raise InputError("--budget: needs at least 2" if budget < 2 else "give --step or --vary, not both")
    loaded = load_scenario(scenario, settings)
    knobs = [[Knob(k, None, expand(k, each)) for k, each in vary.items()]] if vary else find_knobs(loaded, steps)
    for key in vary or ():
        check_key(key, list(loaded.params))
    if out is not None:
        check_folder(Path(out), ["tune.json", "tune.csv"])
    if verify:
        check_room(loaded, verify)
    first, given = _timed(loaded, full)
    for fault in first.faults:
        raise Fault(f"the given tiling is wrong already: {fault}")
    search = _Search(
        _Job(scenario, settings, full, _shapes(loaded), first.warnings), knobs, given, budget, jobs, progress
    )
    tilings: dict[str, Tiling] = {"given": {}}
    if any(AUTO in knob.choices for own in knobs for knob in own):
        tilings["automatic"] = search.changed({}, {k.key: AUTO for own in knobs for k in own if AUTO in k.choices})
    best, verified, notes = _winner(search, list(tilings.values()), verify)
    trials = {name: search.trial(tiling) for name, tiling in (tilings | {"best": best}).items()}
    tuning = Tuning(
        name=loaded.name,
        chip=loaded.chip.name,
        settings=plain_value(best),
        latency_us={name: trial.latency_us for name, trial in trials.items() if trial.reason is None},
        kernel_us={name: trial.kernel_us for name, trial in trials.items() if trial.reason is None},
        verified=verified,
        notes=notes + [f"the search ended at its --budget of {budget} tilings"] * search.is_cut_short,
        trials=list(search.rows()),
    )
    if out is not None:
        tuning.files = files.write_tuning(tuning, Path(out))
    return tuning


class _Search:
    """Moves to the best value of one knob at a time, or of a tile's two sides at once, until none helps."""

    def __init__(
        self, job: _Job, knobs: list[list[Knob]], given: _Trial, budget: int, jobs: int | None, progress: bool
    ) -> None:
        self.job = job
        self.is_cut_short = False
        self._given = {knob.key: knob.given for own in knobs for knob in own}
        self._groups = [group for own in knobs for group in _groups(own)]
        self._trials: dict[str, tuple[Tiling, _Trial]] = {self._name({}): ({}, given)}
        self._budget, self._jobs, self._progress = budget, jobs, progress

    def changed(self, tiling: Tiling, changes: Tiling) -> Tiling:
        both = tiling | changes
        return {key: both[key] for key, given in self._given.items() if both.get(key, given) != given}

    def trial(self, tiling: Tiling) -> _Trial:
        return self._trials[self._name(tiling)][1]

    def reject(self, tiling: Tiling, reason: str) -> None:
        self._trials[self._name(tiling)] = (tiling, _Trial(reason=reason))

    def best(self, starts: list[Tiling]) -> Tiling:
        self._time(starts, 0)
        best, before = self._leader(), None
        while best != before:
            before = best
            for group in self._groups:
                keys, choices = [knob.key for knob in group], itertools.product(*(knob.choices for knob in group))
                limit = max(_LEAST_LIMIT, _MOST_GROWTH * self.trial(best).instructions)
                self._time([self.changed(best, dict(zip(keys, each, strict=True))) for each in choices], limit)
                best = self._leader()
        return best

    def rows(self) -> Iterator[dict[str, Any]]:
        for tiling, trial in sorted(self._trials.values(), key=lambda each: each[1][:2]):
            times = {name: None if trial.reason else getattr(trial, name) for name in ("latency_us", "kernel_us")}
            yield plain_value(self._given | tiling) | times | {"reason": trial.reason}

    def _name(self, tiling: Tiling) -> str:
        return setting_text(plain_value(tiling))

    def _leader(self) -> Tiling:
        """Of equals, the one that changes least."""
        return min(self._trials.values(), key=lambda each: (*each[1][:2], len(each[0])))[0]

    def _time(self, tilings: list[Tiling], most_instructions: int) -> None:
        new = [each for name, each in {self._name(each): each for each in tilings}.items() if name not in self._trials]
        room = self._budget - len(self._trials)
        self.is_cut_short |= len(new) > room
        jobs = [
            self.job._replace(settings=self.job.settings | e, most_instructions=most_instructions) for e in new[:room]
        ]
        title = f"after {len(self._trials)} tilings, timing more" * self._progress
        for tiling, trial in zip(new, pool.run_all(_try, jobs, self._jobs, title), strict=False):
            self._trials[self._name(tiling)] = (tiling, trial)


def _groups(knobs: list[Knob]) -> list[list[Knob]]:
    if math.prod(len(knob.choices) for knob in knobs) <= _MOST_AT_ONCE:
        return [knobs]
    # What fits along one side of a tile depends on the other, so a coarse grid of both comes first.
    sides = [k._replace(choices=[c for c in k.choices if isinstance(c, int) and c.bit_count() == 1]) for k in knobs[:2]]
    fits = 1 < math.prod(len(side.choices) for side in sides) <= _MOST_AT_ONCE
    return [*[sides] * fits, *([knob] for knob in knobs)]


def _shapes(scenario: Scenario) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in scenario.tensors.items()}


def _timed(scenario: Scenario, full: bool, most_instructions: int = 0) -> tuple[Result, _Trial]:
    player = Player(scenario, data=False, verify=False, full=full, trace=False)
    if 0 < most_instructions < player.instructions:
        raise InputError(f"not timed: it has over {_MOST_GROWTH} times the instructions of a better one")
    result = player.play()
    return result, _Trial(result.latency_us, result.kernel_us, player.instructions)


def _try(job: _Job) -> _Trial:
    try:
        scenario = load_scenario(job.scenario, job.settings)
        if _shapes(scenario) != job.shapes:
            return _Trial(reason="it changes the shape of a tensor, and so the work")
        result, trial = _timed(scenario, job.full, job.most_instructions)
    except (Exception, SystemExit) as error:
        return _Trial(reason=reason_of(error))
    doubts = [*result.faults, *(each for each in result.warnings if each not in job.warnings)]
    return _Trial(reason=doubts[0]) if doubts else trial


def _winner(search: _Search, starts: list[Tiling], verify: bool) -> tuple[Tiling, bool | None, list[str]]:
    """A tiling that computes less is faster, so a winner with wrong values is struck out and the search goes on."""
    notes: list[str] = []
    while True:
        best = search.best(starts) if len(notes) < _MOST_CHECKS else {}
        if not verify:
            return best, None, notes
        wrong, verified = _check(search.job, best, notes)
        if wrong is None or not best:
            return best, verified, notes + [f"the given tiling is wrong: {wrong}"] * bool(wrong)
        search.reject(best, wrong)
        notes.append(f"struck out {', '.join(f'{key}={setting_text(each)}' for key, each in best.items())}: {wrong}")


def _check(job: _Job, tiling: Tiling, notes: list[str]) -> tuple[str | None, bool | None]:
    """What is wrong with its values, and whether they are verified."""

    def computed(changes: Tiling) -> Result:
        return Player(load_scenario(job.scenario, job.settings | changes), True, True, job.full, trace=False).play()

    result = computed(tiling)
    if result.faults:
        return result.faults[0], False
    if result.verified is None and tiling:
        for name, expected in computed({}).outputs.items():
            found, expected = result.outputs[name].astype(float), expected.astype(float)
            size = np.nan_to_num(np.abs(expected), posinf=0).sum() / max(1, expected.size)
            if not np.allclose(found, expected, _AGREEMENT, _AGREEMENT * size, equal_nan=True):
                return f"{name} differs from what the given tiling computes", False
        notes.append("a kernel has no reference; the winner's outputs are within 1% of the given tiling's")
    return None, result.verified
