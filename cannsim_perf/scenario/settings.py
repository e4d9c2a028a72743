"""Applies `--set KEY=VALUE` to what a scenario's file says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from cannsim_perf.errors import InputError, suggest
from cannsim_perf.scenario.schema import Options, explain
from hwmodels.chip import Chip
from hwmodels.chipfile import load_chip

RESERVED = ("chip", "ranks", "topology", *Options.model_fields)


@dataclass
class Settings:
    """The settings, sorted by what they name."""

    params: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    chip: Chip | None = None
    ranks: Any = None
    topology: Any = None

    def apply(self, options: Options) -> Options:
        try:
            return Options.model_validate(options.model_dump() | self.options)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"the setting {first['loc'][0]}: {explain(first)}") from None


def sort_settings(given: Mapping[str, Any], params: list[str]) -> Settings:
    settings = Settings()
    for key, value in given.items():
        if value is None:
            raise InputError(f"the setting {key} has no value")
        if key in params:
            settings.params[key] = value
        elif key in Options.model_fields:
            settings.options[key] = value
        elif key == "chip":
            settings.chip = value if isinstance(value, Chip) else load_chip(str(value))
        elif key == "ranks":
            settings.ranks = value
        elif key == "topology":
            settings.topology = value
        elif key.startswith("chip."):
            settings.figures[key.removeprefix("chip.")] = value
        else:
            raise InputError(f"the setting {key} names no param or option; {suggest(key, [*params, *RESERVED])}")
    return settings


def recorded(given: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """The settings as a result shows them, with one spelling for each option's value."""
    shown = {}
    for key, value in given.items():
        if key in Options.model_fields:
            value = getattr(options, key)
            value = ("on" if value else "off") if isinstance(value, bool) else "default" if value is None else value
        value = value.name if isinstance(value, Chip) else value.item() if hasattr(value, "item") else value
        plain = isinstance(value, int | str | list) or (isinstance(value, float) and abs(value) < 1e308)
        shown[key] = value if plain else str(value)
    return shown
