"""Frozen models of options, and their errors in plain words."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from samestep.checks import suggest
from samestep.errors import ConfigError

Natural = Annotated[int, Field(ge=0, lt=2**62)]
Positive = Annotated[int, Field(ge=1, lt=2**62)]

_KINDS = {
    "bool": "true or false, without quotes",
    "callable": "a function",
    "dict": "an object in { }",
    "finite": "a finite number",
    "float": "a number, without quotes",
    "int": "a whole number, such as 8",
    "invalid": "a name in quotes",
    "model": "an object in { }",
    "string": "text in quotes",
}
_BOUNDS = {
    "greater_than": "more than {gt:g}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt:g}",
    "literal_error": "{expected}",
    "too_short": "an object with at least one entry",
}


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True, hide_input_in_errors=True)

    @classmethod
    def of(cls, values: Mapping[str, Any], opening: str = "") -> Self:
        """The model with these values. `opening` starts the error's text."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = dict.fromkeys(map(cls.describe, error.errors()[:10]))
            raise ConfigError(" ".join([opening, *problems]).strip()) from None

    @classmethod
    def from_code(cls, arguments: Mapping[str, Any]) -> Self:
        """The model for keyword arguments, which may hold NumPy's integers and, in `skip`, any sequences."""
        return cls.of({name: _plain(value, 2 * (name == "skip")) for name, value in arguments.items()})

    @classmethod
    def describe(cls, problem: Any) -> str:
        """One of pydantic's findings in the user's terms. Values are left out, as they may be credentials."""
        path, kind, limits = [str(part) for part in problem["loc"]], problem["type"], problem.get("ctx", {})
        place = ".".join(part for part in path if part != "[key]")
        if kind == "extra_forbidden":
            return f"Unknown key {place!r}. {suggest(path[-1], cls.model_fields)}"
        if kind == "missing":
            return f"{place!r} is missing. Add it."
        if kind == "value_error":
            return str(limits["error"])
        if path[0] == "skip" and kind in ("list_type", "too_short", "too_long"):
            return "'skip' must be a list of [start, stop] pairs, such as [[100, 200]]."
        if path[0] == "holdout":
            return "'holdout' must be a number of rows, or such numbers by source, as in {\"web\": 2000}."
        subject = f"The key in {place!r}" if path[-1] == "[key]" else repr(place)
        if kind in _BOUNDS:
            return f"{subject} must be {_BOUNDS[kind].format(**limits)}."
        return f"{subject} must be {_KINDS.get(kind.partition('_')[0], 'another value')}."


def takes[F: Callable[..., Any]](options: type[Model]) -> Callable[[F], F]:
    """Makes `help()` and `inspect` list the options that a function takes as `**options`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        listed = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=field.get_default(call_default_factory=True)
            )
            for name, field in options.model_fields.items()
        ]
        function.__signature__ = signature.replace(parameters=own + listed)  # type: ignore[attr-defined]
        return function

    return decorate


def _plain(value: Any, list_depth: int) -> Any:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if list_depth and isinstance(value, Iterable) and (list_depth > 1 or isinstance(value, list | tuple)):
        return [_plain(item, list_depth - 1) for item in value]
    return value
