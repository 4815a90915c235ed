"""Checks that the ranks would follow one order."""

from typing import Any

from samestep.errors import TopologyError


def require_agreement(everyone: list[dict[str, Any]], remedy: str) -> None:
    """Refuse ranks whose facts differ. `everyone` holds each rank's facts."""
    for rank, theirs in enumerate(everyone):
        for name in everyone[0] | theirs:
            if (first := everyone[0].get(name)) != (other := theirs.get(name)):
                raise TopologyError(
                    f"The ranks differ in {name}: rank 0 has {first!r:.300} and rank {rank} has {other!r:.300}. "
                    + remedy
                )
