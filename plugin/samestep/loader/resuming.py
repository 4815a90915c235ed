"""Decides whether a state goes on as it is, is carried over a revision, or is refused."""

from typing import Any

from samestep.errors import Changed, StateError
from samestep.feeds.feed import Feed
from samestep.state.envelope import differences
from samestep.state.loader import LoaderState, Revision


def resume(feed: Feed, saved: LoaderState, order: dict[str, Any], revise_at: int | None) -> list[Revision]:
    """Move a feed to a saved place, or raise and change nothing. Gives all the run's revisions."""
    latest, changed_order = saved.revisions[-1] if saved.revisions else None, differences(saved.order, order)
    is_due = revise_at == saved.position and not saved.handed
    # A state that was saved right after the revision has nothing to carry over, unless something differs again.
    if not is_due or (latest and latest.position == revise_at):
        found = [f"order settings: {changed_order}"] if changed_order else []
        if not (found := found + feed.differences(saved.step_start, saved.sources, latest)):
            feed.restore(saved.step_start, saved.sources, latest)
            return saved.revisions
        if not is_due:
            error = Changed.in_(found).at(saved.position, within_step=bool(saved.handed))
            if revise_at is None or revise_at == saved.position:
                raise error
            raise StateError(f"{error} The present revise_at, {revise_at}, is for a state at that position only.")
    revision = feed.revise(saved)
    notes = list(filter(None, [changed_order, *revision.changes]))
    return [*saved.revisions, revision.model_copy(update={"changes": notes})]
