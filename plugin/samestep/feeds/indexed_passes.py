"""The passes over indexed data, which a revision may have made longer."""

from samestep.errors import ConfigError, StateError
from samestep.order.arrays import Ints
from samestep.order.keys import indexed_order
from samestep.order.legs import Leg, rows_in_pass
from samestep.sources.fingerprint import Recogniser
from samestep.state.loader import IndexedPass, LoaderState, SourceState

OTHER_VALUES = "the rows have other values, and are taken to have kept their places"


def pass_at(latest: IndexedPass, index: int) -> IndexedPass:
    """The pass that holds an index, given one that does not begin after it."""
    if index < latest.end:
        return latest
    (_, _, seed), rows = latest.legs[-1], latest.later_rows
    between = (index - latest.end) // rows
    place = {"pass_index": latest.pass_index + 1 + between, "start": latest.end + between * rows}
    return first_pass(rows, seed).model_copy(update=place)


def first_pass(rows: int, seed: int | None) -> IndexedPass:
    return IndexedPass(pass_index=0, start=0, legs=[(0, rows, seed)], later_rows=rows)


def current_pass(saved: SourceState, seed: int | None) -> IndexedPass:
    """The pass in which a saved source stands."""
    length = saved.data and saved.data.identity.get("length")
    if not (saved.indexed or (isinstance(length, int) and length > 0)):
        raise StateError(f"The state does not say how many rows {saved.name!r} had, so it cannot be revised.")
    return pass_at(saved.indexed or first_pass(length, seed), saved.samples)  # type: ignore[arg-type]


def rows_at(indices: Ints, first: IndexedPass) -> Ints:
    """The rows at some indices of the order, from a known pass on."""
    (_, length, seed), count, places = first.legs[-1], first.later_rows, indices - first.start
    if places.min(initial=0) < 0:
        raise ConfigError(
            f"The data was revised since sample {indices.min()} of the order. Use a checkpoint from before that "
            "revision, with the settings that were in force then."
        )
    rows = indexed_order(places - length + (first.pass_index + 1) * count, count, seed)
    if len(first.legs) > 1 or length != count:
        inside = places < length
        rows[inside] = rows_in_pass(places[inside], [Leg(*leg) for leg in first.legs], first.pass_index)
    return rows


def checked(saved: SourceState, count: int) -> IndexedPass | None:
    if found := saved.indexed:
        places, rows, seeds = zip(*found.legs, strict=True)
        if set(seeds) == {None} and not found.pass_index and rows[-1] == found.later_rows:
            return None  # That is the plain order, in which Megatron's data sets may grow without a revision.
        fits = all(place < before for place, before in zip(places[1:], rows, strict=False))
        fits = fits and found.start <= saved.samples
        if not (fits and places[0] == 0 and sorted(rows) == list(rows) and rows[-1] <= found.later_rows == count):
            raise StateError("The state is damaged: its revised pass does not fit the data. Use another checkpoint.")
    return found


def revised_pass(
    state: LoaderState, recogniser: Recogniser, count: int, seed: int | None
) -> tuple[IndexedPass, list[str]]:
    """The current pass when what is left of it is dealt anew, among `count` rows. Also what a user should know."""
    saved, order = state.sources[0], state.order
    if len(state.sources) > 1 or saved.round or saved.before or saved.data is None:
        raise StateError(
            "The state was saved from a stream, a mix or packed data, and indexed data alone cannot go on from there. "
            'Pass it as a mix of one, samestep.mix({"name": (data, 1)}), or start the data afresh.'
        )
    if not recogniser.continues(saved.data):
        raise StateError(
            f"The revision cannot tell which rows are left, because the state was saved with other "
            f"{'; '.join(recogniser.differences(saved.data))}. Indexed data can only grow at its end. Put the earlier "
            "rows back in their places and keep the holdout as it was, or start the data afresh."
        )
    old_seed = order.get("seed") if order.get("shuffle") else None
    current = current_pass(saved, old_seed if isinstance(old_seed, int) else None)
    place, before = saved.samples - current.start, current.legs[-1][1]
    is_over, added = state.epoch > current.pass_index, count - current.later_rows
    legs = [*(leg for leg in current.legs if leg[0] < place), (place, before if is_over else count, seed)]
    notes = [f"{added:,} new rows join the {'next ' * is_over}pass"] if added else []
    if not added and recogniser.differences(saved.data):
        notes.append(OTHER_VALUES)
    return current.model_copy(update={"legs": legs, "later_rows": count}), notes
