"""A place in a training run."""

from dataclasses import dataclass, replace

BEFORE, WITHIN, AFTER = "before", "within", "after"


@dataclass(frozen=True, kw_only=True)
class Position:
    """A point at which no gradients are pending. Batches are counted per rank."""

    epoch: int
    stage: str = BEFORE
    """Whether the epoch's start hooks are still to run, its batches are under way, or its end hooks have run."""
    done: int = 0
    """Batches trained in this epoch, stand-ins included."""
    taken: int = 0
    """Batches used up on every rank: beyond ``done`` with a ``dataloader_iter``, and short of it where ranks idle."""
    last: bool = False
    """Whether the epoch has no further batch."""
    unfinished: bool = False
    """Whether what follows a batch (validation, plateau schedulers) is still to run for the last one done."""
    validated: int = -1
    """The count of batches at the epoch's latest validation. Beyond ``done``, it ran between two optimizer steps."""
    total: int = 0
    """Batches trained in all epochs."""
    logger_step: int = 0

    @property
    def has_batches_left(self) -> bool:
        """Whether the epoch is under way, and goes on with a batch."""
        return self.stage == WITHIN and not self.last

    def next_epoch(self) -> "Position":
        return Position(epoch=self.epoch + 1, total=self.total, logger_step=self.logger_step)

    def moved_to(self, done: int, taken: int | None = None) -> "Position":
        validated = done if self.validated >= self.done else -1
        return replace(self, done=done, taken=done if taken is None else taken, validated=validated)
