"""The shares of a mix from its latest revision on, with the estimates that they rest on."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from samestep.errors import DataError
from samestep.feeds.stream.estimates import Size, estimate
from samestep.feeds.stream.reading import Reading
from samestep.order.mixing import Phase, rebased
from samestep.order.weights import Mix, TokenScale
from samestep.runtime.exchange import Exchange
from samestep.runtime.settings import Settings
from samestep.state.loader import Revision


@dataclass(frozen=True)
class Weighting:
    mix: Mix
    settings: Settings
    sizes: dict[str, float]
    """The samples in a pass, for the weight "size". Until none is `missing`, the phases only tell who has a share."""
    revision: Revision | None = None
    estimates: dict[str, Size] = field(default_factory=dict)
    """Those that this process has made. A state brings only the `sizes`."""

    @cached_property
    def phases(self) -> list[Phase]:
        phases = self.mix.phases(self._scale, self.sizes)
        if self.revision is None:
            return phases
        return rebased(phases, self._scale.start, [self.revision.samples.get(name, 0) for name in self.mix.sources])

    @cached_property
    def missing(self) -> list[str]:
        return [name for name in self.mix.measured(self._scale) if name not in self.sizes]

    def measured(self, readings: list[Reading], exchange: Exchange) -> "Weighting":
        """With an estimate of each size that is missing. The exchange's ranks share the reading."""
        if not self.missing:
            return self
        found = estimate([reading for reading in readings if reading.name in self.missing], exchange)
        estimates = dict(zip(self.missing, found, strict=True))
        sizes = {name: float(f"{size.samples:.6g}") for name, size in estimates.items()}
        if empty := [name for name, size in sizes.items() if not size]:
            raise DataError(
                f'A sample of {empty[0]!r} has no rows, so the weight "size" cannot be worked out. Check its files and '
                "filters, or give the weights as numbers."
            )
        return replace(self, sizes=self.sizes | sizes, estimates=estimates)

    @property
    def _scale(self) -> TokenScale:
        length = self.settings.pack.seq_length if self.settings.pack else None
        if self.revision is None:
            return TokenScale(length)
        start = self.settings.skips.reached(self.revision.position)
        return TokenScale(length, start, self.revision.tokens, self.revision.earlier_tokens)
