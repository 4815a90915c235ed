"""A loader's options, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samestep.checks import whole_number
from samestep.errors import ConfigError
from samestep.order.packing import Pack
from samestep.order.skips import Skips
from samestep.rows.collate import AfterCollate
from samestep.rows.labels import collate_checked, with_labels


@dataclass
class Settings:
    """The options of `Loader` that its feed needs."""

    seed: int
    shuffle: bool
    repeat: bool
    drop_last: bool
    collate_fn: Callable[[list[Any]], Any] | None
    num_workers: int
    pin_memory: bool
    lanes: int
    shuffle_buffer: int
    pack: Pack | None
    skips: Skips
    skip_bad_units: bool
    read_retries: int
    timeout: float
    applies_masks: bool = True
    """False where the batches must be those of a DataLoader."""

    def __post_init__(self) -> None:
        for name, least in {"seed": 0, "num_workers": 0, "read_retries": 0, "lanes": 1, "shuffle_buffer": 1}.items():
            setattr(self, name, whole_number(name, getattr(self, name), least))
        for name in ("shuffle", "repeat", "drop_last", "pin_memory", "skip_bad_units"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, but is {getattr(self, name)!r}.")
        if not (self.pack is None or isinstance(self.pack, Pack)):
            raise ConfigError(f"pack must be a samestep.Pack(seq_length), but is {self.pack!r}.")
        if not (self.collate_fn is None or callable(self.collate_fn)):
            raise ConfigError(f"collate_fn must be a function of a list of rows, but is {self.collate_fn!r}.")

    @property
    def has_own_collate_fn(self) -> bool:
        """Whether the user's code makes the batches."""
        return not (self.collate_fn is None or isinstance(self.collate_fn, AfterCollate))

    @property
    def closes_passes(self) -> bool:
        """Whether a pass's last packed sample is padded, instead of being filled up from the next pass."""
        return self.pack is not None and self.pack.method == "concat" and not (self.drop_last or self.repeat)

    def labelled(self, batch: Any) -> Any:
        """The default batch with its loss masks applied. Packing has done that already."""
        return with_labels(batch) if self.applies_masks and not self.pack else batch

    def collate(self, collate_fn: Callable[[list[Any]], Any], rows: list[Any]) -> Any:
        """The batch of a `collate_fn`, held to the rows' loss masks and document borders."""
        return collate_checked(collate_fn, rows, self.pack) if self.applies_masks else collate_fn(rows)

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
