"""One source of a config's `data`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from samestep.runtime.validation import Model, Natural, Positive

Position = Annotated[int, Field(ge=0, lt=2**62, strict=False)]  # JSON keys are strings.
Point = Annotated[Position | Annotated[str, Field(pattern=" tokens$")], Field(union_mode="left_to_right")]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)] | Literal["size"]
TrainOn = Literal["assistant", "last", "all"]
_OF_TRAINING = ("weight", "max_passes", "holdout", "validation")


class SourceConfig(Model):
    """One entry of `data`: the arguments of `datasets.load_dataset`, and how the source is used."""

    model_config = ConfigDict(extra="allow")

    path: str
    weight: Weight | dict[Point, Weight] = 1.0
    max_passes: Positive | None = None
    holdout: Natural | None = None
    validation: str | list[str] | dict[str, Any] | None = None
    """The source's own validation files, or the keys in which its validation data differs from it."""
    text_column: str | None = None
    train_on: TrainOn | None = None
    chat_template: str | None = None
    vocab_size: Positive | None = None
    transforms: tuple[dict[str, Any], ...] = ()
    """Each has a "name", and its arguments beside that."""

    @field_validator("transforms", mode="before")
    @classmethod
    def _as_objects(cls, written: Any) -> Any:
        if isinstance(written, list | tuple):
            found = tuple({"name": each} if isinstance(each, str) else each for each in written)
            if all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in found):
                return found
        raise ValueError('"transforms" must be a list such as ["fim"] or [{"name": "fim", "rate": 0.5}].')

    def for_validation(self) -> "SourceConfig":
        changes = self.validation if isinstance(self.validation, dict) else {"data_files": self.validation}
        own = {name: value for name, value in self.model_dump(exclude_unset=True).items() if name not in _OF_TRAINING}
        return self.of(own | changes, 'The "validation" of a source is not valid.')

    def __repr_args__(self) -> Any:
        # The other arguments may hold credentials.
        return [("weight", self.weight)]
