"""The places where a training batch can be timed and its figures logged."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel

from lightning_coll.strategy.patches import Patches


def wrap_training_batch(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap one training batch, from fetching it to the end of ``on_train_batch_end``. Validation is outside."""
    patches.wrap(trainer.fit_loop.epoch_loop, "advance", wrapper)


def wrap_after_batch(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap what follows each training batch, which includes any validation that is due."""
    patches.wrap(trainer.fit_loop.epoch_loop, "on_advance_end", wrapper)


def logger_step(trainer: Trainer) -> int | None:
    """The step under which Lightning hands the current batch's metrics to the loggers; None while it accumulates."""
    loop = trainer.fit_loop.epoch_loop
    return None if loop._should_accumulate() else loop._batches_that_stepped


def when_gradients_are_computed(loss: Tensor, action: Callable[[], None]) -> None:
    """Run ``action`` at the end of ``loss``'s backward pass, just before torch's DDP wrapper waits for its buckets."""
    # Final callbacks run in the order in which they were queued, and nothing is queued before the root's.
    loss.register_hook(lambda _: Variable._execution_engine.queue_callback(action))


def has_comm_hook(wrapper: DistributedDataParallel) -> bool:
    return "comm_hook" in wrapper._get_ddp_logging_data()
