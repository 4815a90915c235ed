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


class Split(NamedTuple):
    """How a step is cut into batches."""

    accumulation: int
    batch_size: int
    """Over all ranks. 0 if it is not known."""


def for_saving(loop: dict[str, Any], split: Split, unfinished: StepStart | None, ends_epoch: bool) -> None:
    """A checkpoint holds no gradients, so a step that is `unfinished` must be taken again from its start."""
    loop["state_dict"][_KEY] = split._asdict() | {"ends_epoch": ends_epoch and not unfinished}
    if unfinished:
        loop["state_dict"]["combined_loader"] = unfinished.states
        _set_batches(loop, unfinished.batches_in_epoch, unfinished.batches)
        return
    # A signal or the script may save between the optimizer's step and Lightning's counting of its batch.
    for counts in loop[_BATCHES]["current"], loop[_BATCHES]["total"]:
        counts["processed"] = counts["started"]


def for_loading(loop: dict[str, Any]) -> tuple[dict[str, Any], Split | None, bool]:
    """The counts to load, the split that they were saved with, and whether a new epoch begins."""
    match loop.get("state_dict", {}).get(_KEY):
        case None:
            return loop, None, False
        case {"accumulation": int(batches), "batch_size": int(size), "ends_epoch": bool(ends_epoch)} if batches > 0:
            loop = deepcopy(loop)
        case _:
            raise StateError(f"The checkpoint's {_KEY!r} entry is damaged. Use another checkpoint.")
    if ends_epoch:
        # The loader is in its next epoch. Lightning would find that out from a length, which may have changed.
        _set_batches(loop, 0, loop[_BATCHES]["total"]["processed"])
        for counts in loop["epoch_progress"].values():
            counts.update(dict.fromkeys(counts, counts["started"]))
    return loop, Split(batches, size), ends_epoch


def convert(progress: Any, before: Split, now: Split) -> None:
    """Steps end where the count of batches is a multiple of the accumulation, so the two must change together."""
    for counts in () if before == now else (progress.current, progress.total):
        if before.batch_size and now.batch_size:
            steps = counts.processed * before.batch_size // now.batch_size // now.accumulation
        else:
            steps = counts.processed // before.accumulation
        shift = steps * now.accumulation - counts.processed
        counts.load_state_dict({name: count + shift for name, count in counts.state_dict().items()})


def _set_batches(loop: dict[str, Any], in_epoch: int, total: int) -> None:
    names = loop[_BATCHES]["total"]
    loop[_BATCHES] = {
        "current": dict.fromkeys(names, in_epoch),
        "total": dict.fromkeys(names, total),
        "is_last_batch": False,
    }
