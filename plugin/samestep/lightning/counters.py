"""Lightning's counts of batches and epochs, as its checkpoints hold them under `loops.fit_loop`."""

from copy import deepcopy
from typing import Any, NamedTuple

from samestep.errors import StateError

_KEY = "samestep"
_BATCHES = "epoch_loop.batch_progress"


class StepStart(NamedTuple):
    """Where training stood before an optimizer step."""

    states: list[dict[str, Any]]
    batches_in_epoch: int
    batches: int


def for_saving(loop: dict[str, Any], accumulation: int, unfinished: StepStart | None, ends_epoch: bool) -> None:
    """A checkpoint holds no gradients, so a step that is `unfinished` must be taken again from its start."""
    loop["state_dict"][_KEY] = {"accumulation": accumulation, "ends_epoch": ends_epoch and not unfinished}
    if unfinished:
        loop["state_dict"]["combined_loader"] = unfinished.states
        _set_batches(loop, unfinished.batches_in_epoch, unfinished.batches)


def for_loading(loop: dict[str, Any], accumulation: int) -> tuple[dict[str, Any], bool]:
    """The counts for this accumulation, and whether a new epoch begins.

    Lightning steps whenever its count of batches is a multiple of the accumulation, so the two must change together.
    """
    match loop.get("state_dict", {}).get(_KEY):
        case None:
            return loop, False
        case {"accumulation": int(before), "ends_epoch": bool(ends_epoch)} if before > 0:
            loop = deepcopy(loop)
        case _:
            raise StateError(f"The checkpoint's {_KEY!r} entry is damaged. Use another checkpoint.")
    for counts in loop[_BATCHES]["current"], loop[_BATCHES]["total"]:
        shift = counts["processed"] * accumulation // before - counts["processed"]
        counts.update({name: count + shift for name, count in counts.items()})
    if ends_epoch:
        # The loader is in its next epoch. Lightning would find that out from a length, which may have changed.
        _set_batches(loop, 0, loop[_BATCHES]["total"]["processed"])
        for counts in loop["epoch_progress"].values():
            counts.update(dict.fromkeys(counts, counts["started"]))
    return loop, ends_epoch


def _set_batches(loop: dict[str, Any], in_epoch: int, total: int) -> None:
    names = loop[_BATCHES]["total"]
    loop[_BATCHES] = {
        "current": dict.fromkeys(names, in_epoch),
        "total": dict.fromkeys(names, total),
        "is_last_batch": False,
    }
