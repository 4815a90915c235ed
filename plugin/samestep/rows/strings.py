"""What strings have in common."""

from bisect import bisect_left
from collections.abc import Sequence


def common_start(strings: Sequence[str]) -> str:
    """The longest string that all begin with. Python 3.15 warns about `os.path.commonprefix`."""
    first, last = min(strings, default=""), max(strings, default="")
    return first[: bisect_left(range(len(first)), True, key=lambda end: not last.startswith(first[: end + 1]))]
