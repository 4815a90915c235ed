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
