"""The options of `Loader`, `prepare` and the config. Each is declared once, with its default and its bounds."""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from samestep.checks import suggest
from samestep.errors import ConfigError
from samestep.order.balancing import Balance, Layout
from samestep.order.packing import Pack
from samestep.order.skips import Skips
from samestep.order.steps import Deal, deal_in_order
from samestep.rows.collate import AfterCollate
from samestep.runtime.faults import DEFAULT_RETRIES
from samestep.runtime.topology import default_timeout
from samestep.runtime.validation import Model, Natural, Positive


def _as_pack(value: Any) -> Pack | None:
    """A config gives the arguments of `Pack` as an object."""
    if value is None or isinstance(value, Pack):
        return value
    if not (isinstance(value, dict) and value):
        raise ConfigError("'pack' must be an object such as {\"seq_length\": 2048}, or in code a samestep.Pack(2048).")
    _require_fields("pack", value, Pack)
    if "seq_length" not in value:
        raise ConfigError("'pack.seq_length' is missing. Add it.")
    return Pack(**value)


def _as_balance(value: Any) -> Balance | None:
    if value is None or isinstance(value, Balance):
        return value
    if isinstance(value, bool):
        return Balance() if value else None
    if not isinstance(value, dict):
        raise ConfigError('\'balance\' must be true, an object such as {"layout": "flat"}, or a samestep.Balance().')
    _require_fields("balance", value, Balance)
    return Balance(**value)


def _require_fields(option: str, given: dict[Any, Any], kind: type[Pack | Balance]) -> None:
    known = [field.name for field in fields(kind)]
    for name in given:
        if name not in known:
            raise ConfigError(f"Unknown key {f'{option}.{name}'!r}. {suggest(str(name), known)}")


class SharedOptions(Model):
    seed: Natural = 0
    repeat: bool = False
    lanes: Positive = 64
    revise_at: Natural | None = None
    timeout: float = Field(default_factory=default_timeout, gt=0, lt=1e9)


class LoaderOptions(SharedOptions):
    shuffle: bool = True
    drop_last: bool = True
    num_workers: Natural = 0
    pin_memory: bool = False
    shuffle_buffer: Positive = 8192
    pack: Annotated[Pack | None, BeforeValidator(_as_pack)] = None
    balance: Annotated[Balance | None, BeforeValidator(_as_balance)] = None
    skip: list[Annotated[list[Natural], Field(min_length=2, max_length=2)]] = []
    holdout: Natural | dict[str, Natural] = 0
    skip_bad_units: bool = False
    read_retries: Natural = DEFAULT_RETRIES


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
    hidden_size: int | None = None
    """The model's, if a hook has found it."""
    default_layout: Literal["flat", "padded"] = "padded"
    """Only a hook can know that the model keeps joined rows apart."""

    def model_post_init(self, _: Any) -> None:
        Skips(self.skip)  # It refuses a range that ends before it starts.

    @cached_property
    def skips(self) -> Skips:
        return Skips(self.skip)

    @cached_property
    def layout(self) -> Layout:
        """The form of a micro-batch of tokens."""
        return self.layout_under(self.balance)

    def layout_under(self, balance: Balance | None) -> Layout:
        if self.pack:
            return "packed"
        if balance is None:
            return "collated"
        layout = balance.layout or self.default_layout
        return "collated" if layout == "padded" and self.has_own_collate_fn else layout

    @property
    def model_width(self) -> int | None:
        return (self.balance and self.balance.hidden_size) or self.hidden_size

    @property
    def has_own_collate_fn(self) -> bool:
        """Whether the user's own code makes the batches."""
        return not (self.collate_fn is None or isinstance(self.collate_fn, AfterCollate))

    @property
    def sample_cells(self) -> int:
        return self.pack.seq_length if self.pack else 1

    @property
    def closes_passes(self) -> bool:
        """Whether a pass's last packed sample is padded, instead of being filled up from the next pass."""
        return self.pack is not None and self.pack.method != "best_fit" and not (self.drop_last or self.repeat)

    def holdout_of(self, source: str) -> int:
        return self.holdout.get(source, 0) if isinstance(self.holdout, dict) else self.holdout

    def order(self, streamed: bool) -> dict[str, Any]:
        """The settings that decide the order."""
        order: dict[str, Any] = {"seed": self.seed, "shuffle": self.shuffle}
        if streamed:
            order |= {"lanes": self.lanes, "shuffle_buffer": self.shuffle_buffer}
        if self.pack:
            order["pack"] = self.pack.order()
        if self.closes_passes:
            order["drop_last"] = False
        return order
