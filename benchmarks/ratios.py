"""From runs to figures, and from figures to a ratio and a verdict."""

import operator
from typing import NamedTuple

from benchmarks.setting import MICRO_BATCH

_TESTS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt, "=": operator.eq}
_UNITS = {  # For each figure, what it is multiplied by for show, and its unit.
    "rate": (1e-6, " M tokens/s"),
    "sample_us": (1, " µs"),
    "batch_us": (1, " µs"),
    "step_us": (1, " µs"),
    "seconds": (1, " s"),
    "cpu_seconds": (1, " s"),
    "first_seconds": (1, " s"),
    "first_cpu_seconds": (1, " s"),
    "peak_mib": (1, " MiB"),
    "share": (100, "%"),
    "fill": (100, "%"),
    "files": (1, " files"),
    "books": (1, " books"),
    **dict.fromkeys(["distance", "lanes"], (1, "")),
    **dict.fromkeys(["distance_spread", "files_spread", "busiest", "times_read"], (1, "x")),
    "samples": (1, " rows"),
    "rows_read": (1, " rows"),
    "gap_points": (1, " points"),
    **dict.fromkeys(["real_rate", "slowest_cpu_rate"], (1, " tokens/s")),
    **dict.fromkeys(["gain", "cpu_gain", "predicted_gain", "fitted_gain"], (1, "x")),
    **{f"{layout}_ms": (1, " ms") for layout in ("flat", "padded", "packed")},
    **{f"{name}_cost": (1, "") for name in ("samestep", "bound", "plain", "rebalance", "megatron")},
}


def best(runs):
    """One case's figures: the least of each over its runs, and what follows from those."""
    figures = {key: min(run[key] for run in runs) for key in runs[0]} if runs else {}
    if "tokens" in figures:
        figures["rate"] = figures["tokens"] / figures["cpu_seconds"]
        figures["sample_us"] = figures["cpu_seconds"] / figures["samples"] * 1e6
        figures["batch_us"] = figures["sample_us"] * MICRO_BATCH
    if "real_tokens" in figures:
        figures["real_rate"] = figures["real_tokens"] / figures["seconds"]
        figures["slowest_cpu_rate"] = figures["real_tokens"] / figures["slowest_cpu_seconds"]
    return figures


def number(value):
    """Three digits or so, but never a rounding up to 100, which a share would not deserve."""
    if value >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.2f}" if value >= 99.9 else f"{value:#.3g}" if value >= 0.001 else f"{value:.4f}"


class Figure(NamedTuple):
    case: str
    key: str = "rate"

    @property
    def cases(self):
        return (self.case,)

    def value(self, runs):
        """None if it was not measured."""
        return best(runs.get(self.case, [])).get(self.key)

    def show(self, value, form=number):
        factor, unit = _UNITS.get(self.key, (1, " µs"))
        return "-" if value is None else form(value * factor) + unit


class Excess(NamedTuple):
    """The least distance among some cases, less that of a global shuffle."""

    among: tuple[str, ...]
    shuffled: str

    @property
    def cases(self):
        return (*self.among, self.shuffled)

    def value(self, runs):
        *distances, least = values = [Figure(case, "distance").value(runs) for case in self.cases]
        return None if None in values else max(min(distances) - least, 0)

    def show(self, value):
        return Figure(self.shuffled, "distance").show(value)


class Row(NamedTuple):
    """A comparison. Its target is for the ratio, or for samestep's own figure if there is no other."""

    name: str
    """What an explanation is filed under."""
    work: str
    ours: Figure | Excess
    against: str = ""
    theirs: Figure | Excess | None = None
    target: tuple[str, float] | None = None
    inverse: bool = False
    """True if the ratio is theirs over ours."""

    def result(self, runs):
        ours, theirs = self.ours.value(runs), self.theirs.value(runs) if self.theirs else 1
        if ours is None or theirs is None:
            return None
        above, below = (theirs, ours) if self.inverse else (ours, theirs)
        return above / below if below else None

    def holds(self, runs):
        """None if there is no target or no result."""
        result = self.result(runs)
        return None if result is None or self.target is None else _TESTS[self.target[0]](result, self.target[1])

    def cells(self, runs):
        result, ours = self.result(runs), self.ours.show(self.ours.value(runs))
        theirs = f"{self.against}: {self.theirs.show(self.theirs.value(runs))}" if self.theirs else ""
        ratio = f"{number(result)}x" if self.theirs and result is not None else ""
        verdict = "not measured" if result is None else {True: "yes", False: "**no**", None: ""}[self.holds(runs)]
        target = ""
        if self.target:
            sign, bound = self.target
            target = f"{sign} {bound:g}x" if self.theirs else f"{sign} {self.ours.show(bound, '{:,.7g}'.format)}"
        return [self.work, ours, theirs, ratio, target, verdict]


def compare(work, ours, theirs, against, key, target=None, *, inverse=False):
    name = f"{ours}/{theirs}/{key}"
    return Row(name, work, Figure(ours, key), against, Figure(theirs, key), target, inverse)


def own(work, case, key, target=None):
    return Row(f"{case}/{key}", work, Figure(case, key), target=target)
