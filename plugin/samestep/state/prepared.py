"""The content of the state of a prepared loader that follows a foreign order."""

from typing import Annotated, Any

from pydantic import Field

from samestep.state.envelope import Count, Record

KIND = "prepare"
MAX_WORKERS = 1024


class PreparedState(Record):
    settings: dict[str, Any]
    ranks: Count
    batch_size: Count | None
    position: Count
    epoch: Count
    batches_in_epoch: Count
    batches_in_step: Count
    pass_index: Count
    batches: Count
    samples: Count
    bookmark: tuple[str, ...]
    stream_workers: Annotated[int, Field(ge=1, le=MAX_WORKERS, strict=True)] = 1
    reseeds_stream: bool = True
    data_digest: str | None = None
    repeats: Annotated[int, Field(ge=1, lt=2**32, strict=True)] = 1
    step: Count | None = None
    """Format 1 did not count steps."""

    def contradiction(self) -> str | None:
        # No pass is empty, which also bounds the passes that a resume replays.
        if self.pass_index + self.samples > self.position or self.epoch > self.pass_index + 1:
            return "its passes do not fit its position"
        return None
