"""The last stage of both feeds: from fetched rows to the batch that training gets."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from samestep.order.arrays import Ints
from samestep.order.keys import key
from samestep.order.steps import MicroStep, StepPlan
from samestep.rows.collate import AfterCollate
from samestep.rows.joining import flat_batch, flattened, padded_batch, unlabel_first_tokens
from samestep.rows.labels import collate_checked, with_labels
from samestep.rows.nested import pin
from samestep.runtime.seeding import seeded_call
from samestep.runtime.settings import Settings


class Shelf(Protocol):
    """The samples that have arrived on a rank. A slot is a sample's place among them."""

    def batch(self, start: int, stop: int) -> Any:
        """Some slots as the default batch."""

    def rows(self, start: int, stop: int) -> list[Any]:
        """Some slots as rows for a `collate_fn`."""


type FinishAll = Callable[[Any, list[slice], Ints, Settings], Generator[Any, None, None]]
"""Gets a shelf, each batch's slots and each slot's index in the order, and gives the batches."""


def finish_here(shelf: Shelf, batches: list[slice], indices: Ints, settings: Settings) -> Generator[Any, None, None]:
    for each in batches:
        batch = finish_slots(shelf, each.start, each.stop, int(indices[each.start]), settings)
        yield pin(batch) if settings.pin_memory else batch


def cut(
    shelf: Shelf, plan: StepPlan, rank: int, settings: Settings, finish_all: FinishAll = finish_here
) -> Generator[tuple[MicroStep, Any], None, None]:
    """A rank's finished batches of a plan."""
    indices = settings.skips.indices(plan.of_ranks(slice(rank, rank + 1)))
    with closing(finish_all(shelf, list(plan.batches(rank)), indices, settings)) as batches:
        yield from zip(plan.micro_steps(rank), batches, strict=True)


def finish_slots(shelf: Shelf, start: int, stop: int, index: int, settings: Settings) -> Any:
    return finish(settings, index, partial(shelf.batch, start, stop), partial(shelf.rows, start, stop))


def finish(settings: Settings, index: int, default_batch: Callable[[], Any], rows: Callable[[], list[Any]]) -> Any:
    """The batch whose first sample has this index in the order. Only one of the two functions is called."""
    collate_fn = settings.collate_fn
    if collate_fn is None or isinstance(collate_fn, AfterCollate):
        batch = default_batch()
        if settings.balance and not settings.pack:
            batch = flat_batch(batch) if settings.layout == "flat" else padded_batch(batch)
        elif settings.applies_masks and not settings.pack:  # Packing has applied them already.
            batch = with_labels(batch)
        return batch if collate_fn is None else collate_fn.finish(batch)
    collate = partial(collate_checked, collate_fn, pack=settings.pack) if settings.applies_masks else collate_fn
    samples = rows()
    batch = seeded_call(key(settings.seed, "collate", index), collate, samples)
    if settings.layout == "flat":
        return flattened(batch, len(samples))
    return unlabel_first_tokens(batch) if settings.balance else batch
