"""Every error that samestep raises."""


class SamestepError(Exception):
    """Base of every samestep error."""


class ConfigError(SamestepError, ValueError):
    """An argument or a config value is wrong, or contradicts another."""


class BatchSizeNotFoundError(SamestepError):
    """A batch size is needed and nothing declares it."""


class AdapterError(SamestepError):
    """An adapter is broken, or two adapters claim one class."""


class TopologyError(SamestepError):
    """The ranks are unknown, disagree with each other, or one of them does not answer."""


class DataError(SamestepError):
    """The data cannot be read or batched."""


class Damaged(DataError):
    """The content of a file is damaged. This is the only kind of error that `skip_bad_units` may skip."""


class StateError(SamestepError):
    """A saved state is missing, damaged, or does not fit this data and these settings."""


class Changed(StateError):
    """The data or the order settings are not those of the state. A revision can accept that."""

    @classmethod
    def in_(cls, findings: list[str]) -> "Changed":
        """Each finding goes on from the word "other"."""
        listed = "; and with other ".join(findings)
        return cls(f"The state was saved with other {listed}. Resuming would train on other samples.")

    def at(self, position: int, *, within_step: bool = False) -> StateError:
        """The error for users, with the remedy for a state at this position."""
        accept = (
            "revise from a checkpoint that was saved between two steps"
            if within_step
            else f'add this line to the config: "revise_at": {position} (in code: revise_at={position})'
        )
        return StateError(
            f"{self} Put things back as they were, or start the data afresh (under a framework, with afresh_at_step). "
            f"If the change is meant, {accept}."
        )
