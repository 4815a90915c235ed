"""The options of `Loader`, `prepare` and the config. Each is declared once, with its default and its bounds."""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from samestep.checks import suggest
from samestep.errors import ConfigError
from samestep.order.packing import Pack
from samestep.order.skips import Skips
from samestep.order.steps import Deal, deal_in_order
from samestep.runtime.validation import Model, Natural, Positive


def _as_pack(value: Any) -> Pack | None:
    """A config gives the arguments of `Pack` as an object."""
    if value is None or isinstance(value, Pack):
        return value
    if not (isinstance(value, dict) and value):
        raise ConfigError("'pack' must be an object such as {\"seq_length\": 2048}, or in code a samestep.Pack(2048).")
    known = [field.name for field in fields(Pack)]
    for name in value:
        if name not in known:
            raise ConfigError(f"Unknown key {f'pack.{name}'!r}. {suggest(str(name), known)}")
    if "seq_length" not in value:
        raise ConfigError("'pack.seq_length' is missing. Add it.")
    return Pack(**value)


class SharedOptions(Model):
    seed: Natural = 0
    repeat: bool = False
    lanes: Positive = 64
    timeout: Annotated[float, Field(gt=0, lt=1e9)] = 1800.0


class LoaderOptions(SharedOptions):
    shuffle: bool = True
    drop_last: bool = True
    num_workers: Natural = 0
    pin_memory: bool = False
    shuffle_buffer: Positive = 8192
    pack: Annotated[Pack | None, BeforeValidator(_as_pack)] = None
    skip: list[Annotated[list[Natural], Field(min_length=2, max_length=2)]] = []
    skip_bad_units: bool = False
    read_retries: Natural = 5


class PrepareOptions(SharedOptions):
    split_batches: bool = False
    batch_size: Positive | None = None
    already_sharded: bool | None = None


class Settings(LoaderOptions):
    """A loader's options, and what only code can set."""

    collate_fn: Callable[[list[Any]], Any] | None = None
    applies_masks: bool = True
    """False where the batches must be those of a DataLoader."""
    deal: Deal = deal_in_order

    def model_post_init(self, _: Any) -> None:
        Skips(self.skip)  # It refuses a range that ends before it starts.

    @cached_property
    def skips(self) -> Skips:
        return Skips(self.skip)

    @property
    def closes_passes(self) -> bool:
        """Whether a pass's last packed sample is padded, instead of being filled up from the next pass."""
        return self.pack is not None and self.pack.method == "concat" and not (self.drop_last or self.repeat)

    def order(self, streamed: bool) -> dict[str, Any]:
        """The settings that decide the order."""
        order: dict[str, Any] = {"seed": self.seed, "shuffle": self.shuffle}
        if streamed:
            order |= {"lanes": self.lanes, "shuffle_buffer": self.shuffle_buffer}
        if self.pack:
            order["pack"] = {name: getattr(self.pack, name) for name in ("seq_length", "column", "method")}
        if self.closes_passes:
            order["drop_last"] = False
        return order
