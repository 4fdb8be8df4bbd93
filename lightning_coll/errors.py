"""The errors this package raises. Each message names the rank, the cause and the fix."""


class CollError(RuntimeError):
    """Base of every error raised by lightning_coll."""


class ConfigError(CollError, ValueError):
    """An option, an environment variable or a combination of them cannot work."""


class RankMismatchError(CollError):
    """Ranks disagree where they must agree: on a call, a model, a setting or their weights."""


class GroupError(CollError, ValueError):
    """A group is ill-formed, unknown, destroyed or used by a rank outside it."""


class CheckpointError(CollError):
    """A checkpoint could not be written, or cannot be trusted."""


class NonFiniteError(CollError):
    """A loss or gradient holds NaN or infinity."""
