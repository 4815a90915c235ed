"""What holds of the extents that were begun, when a revision changes the steps, the tokens or the packing."""

from typing import Any

from samestep.errors import StateError
from samestep.feeds.stream.leftovers import Left
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.trained import Rest, later_rows, trained_of
from samestep.order.packing import Pack
from samestep.state.loader import Fingerprint
from samestep.state.rounds import Trained
from samestep.transforms.chat import holds_chat

AFRESH = "Put the data back as it was. Or start it afresh: in a mix, give the source another name."


def under_present_steps(
    left: Left, saved: Fingerprint, packed: Pack | None, reading: Reading
) -> tuple[Left, list[str]]:
    """Marks hold only under the same pipeline, and the token ranges of cut documents only under the same transforms."""
    now, parts, cut = reading.recogniser.fingerprint, [], 0
    has_same_tokens = _without_packing(saved.transforms) == _without_packing(now.transforms)
    for part in left.parts:
        if (
            (remnant := part.remnant)
            and remnant.given
            and saved.identity.get("pipeline") != now.identity.get("pipeline")
        ):
            raise StateError(
                f"The steps of {reading.name!r} were {saved.identity.get('pipeline')!r:.300}, and are now "
                f"{now.identity.get('pipeline')!r:.300}. They do not tell which stored row a row comes from, so the "
                f"revision cannot tell which rows are left. {AFRESH}"
            )
        if remnant and not (has_same_tokens and reading.settings.pack):
            (stored, count), (given, more) = _uncut(remnant.stored), _uncut(remnant.given)
            check, cut = remnant.check if has_same_tokens else None, cut + count + more
            part = part._replace(remnant=remnant._replace(stored=stored, given=given, check=check))
        if part.remnant and packed and _truncates_anew(packed, reading):
            part = part._replace(remnant=part.remnant._replace(is_truncated_anew=True))
        parts.append(part)
    note = f"{cut:,} documents were trained on in part and come again whole, because their tokens are other ones now"
    return Left(left.whole_units, parts), [note] if cut else []


def _without_packing(transforms: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Chat data notes its packing method, which changes no token."""
    return [each | {"cut_anywhere": None} for each in transforms]


def _truncates_anew(before: Pack, reading: Reading) -> bool:
    """Whether examples keep their starts, but may end elsewhere. best_fit's "split" leaves out pieces in between."""
    if (now := reading.pack) is None or any((p.method, p.overflow) == ("best_fit", "split") for p in (before, now)):
        return False
    return before != now and bool(before.overflow or now.overflow or holds_chat(reading.stream))


def _uncut(trained: Trained | None) -> tuple[Trained | None, int]:
    """Without the rows that were trained on in part, and their number."""
    if trained is None:
        return None, 0
    done: dict[int, Rest] = {row: rest for row, rest in later_rows(trained).items() if not rest.ranges}
    return trained_of(trained.before, done), len(later_rows(trained)) - len(done)
