"""Where our state lies in a checkpoint, and its version."""

STATE_KEY = "lightning_coll"
"""The one checkpoint key that is ours. Each adapter keeps its state under a name of its own inside it."""

FORMAT_VERSION = 2
"""Of ``checkpoint[STATE_KEY]``. Raise it when older releases would misread what this one writes."""
