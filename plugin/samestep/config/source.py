"""One source of a config's `data`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from samestep.runtime.validation import Model

Position = Annotated[int, Field(ge=0, lt=2**62, strict=False)]  # JSON keys are strings.
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
TrainOn = Literal["assistant", "last", "all"]


class SourceConfig(Model):
    """One entry of `data`: the arguments of `datasets.load_dataset`, and how the source is used."""

    model_config = ConfigDict(extra="allow")

    path: str
    weight: Weight | dict[Position, Weight] = 1.0
    text_column: str | None = None
    train_on: TrainOn | None = None
    chat_template: str | None = None

    def __repr_args__(self) -> Any:
        # The other arguments may hold credentials.
        return [("weight", self.weight)]
