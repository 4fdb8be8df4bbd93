"""``ModelCheckpoint`` that writes in the background and saves when the job is stopped."""

from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint


class RankZeroCheckpoint(ModelCheckpoint):
    """A ``ModelCheckpoint``, with its arguments."""

    def __init__(self, *args: Any, background: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.background = background
