"""The last stage of both feeds: from fetched rows to the batch that training gets."""

from collections.abc import Callable
from functools import partial
from typing import Any

from samestep.order.keys import key
from samestep.rows.collate import AfterCollate
from samestep.rows.labels import collate_checked, with_labels
from samestep.runtime.seeding import seeded_call
from samestep.runtime.settings import Settings


def runs_user_code(settings: Settings) -> bool:
    """Whether the user's own `collate_fn` makes the batches."""
    return not (settings.collate_fn is None or isinstance(settings.collate_fn, AfterCollate))


def finish(settings: Settings, index: int, default_batch: Callable[[], Any], rows: Callable[[], list[Any]]) -> Any:
    """The batch whose first sample has this index in the order. Only one of the two functions is called."""
    collate_fn = settings.collate_fn
    if collate_fn is None or isinstance(collate_fn, AfterCollate):
        batch = default_batch()
        if settings.applies_masks and not settings.pack:  # Packing has applied them already.
            batch = with_labels(batch)
        return batch if collate_fn is None else collate_fn.finish(batch)
    collate = partial(collate_checked, collate_fn, pack=settings.pack) if settings.applies_masks else collate_fn
    return seeded_call(key(settings.seed, "collate", index), collate, rows())
