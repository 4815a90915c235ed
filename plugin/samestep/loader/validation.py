"""Which data a loader is validated on, and the settings under which that data is read."""

from collections.abc import Mapping
from typing import Any

from samestep.checks import suggest
from samestep.errors import ConfigError
from samestep.order.steps import deal_in_order
from samestep.runtime.settings import Settings


def by_source(option: str, given: Any, names: list[str]) -> dict[str, Any]:
    """An option's value for each source that has one. A value that is no dict is for all sources."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    for name in given:
        if name not in names:
            raise ConfigError(f"{option!r} names {name!r}, which is no source. {suggest(str(name), names)}")
    return {name: given[name] for name in names if given.get(name) is not None}


def own_validation(given: Any, holdout: dict[str, int], names: list[str]) -> dict[str, Any]:
    """The `validation` argument by source."""
    if len(names) > 1 and not isinstance(given, Mapping | None):
        raise ConfigError(f"For a mix, 'validation' must name its sources, as in {{{names[0]!r}: data}}.")
    found = by_source("validation", given, names)
    if both := [name for name in found if holdout.get(name)]:
        raise ConfigError(f"The source {both[0]!r} has both 'holdout' and 'validation'. Remove one of them.")
    return found


def validation_settings(training: Settings) -> Settings:
    """Every row once, in batches of the training's form, and in an order that no option of the training changes."""
    once = {"shuffle": False, "repeat": False, "drop_last": False, "seed": 0, "skip": [], "deal": deal_in_order}
    changes = once | {"revise_at": None, "holdout": 0, "lanes": 8, "shuffle_buffer": 8192}
    return Settings.of({name: getattr(training, name) for name in Settings.model_fields} | changes)
