"""The places where a training batch can be timed and its figures logged."""

from collections.abc import Callable
from functools import partial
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


def on_batch_ready(patches: Patches, trainer: Trainer, action: Callable[[], None]) -> None:
    """Run ``action`` once a batch of any loop is on its device, before the first callback sees it."""
    patches.wrap(trainer._logger_connector, "on_batch_start", partial(_preceded_by, action))


def around_fetch(patches: Patches, trainer: Trainer, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Run the two around each read of the training loader, also one by ``training_step(dataloader_iter)``."""
    patches.wrap(trainer.fit_loop.epoch_loop, "_on_before_fetch", partial(_preceded_by, before))
    patches.wrap(trainer.fit_loop.epoch_loop, "_on_after_fetch", partial(_preceded_by, after))


def _preceded_by(action: Callable[[], None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    action()
    return original(*args, **kwargs)


def logger_step(trainer: Trainer) -> int | None:
    """The step under which Lightning hands the current batch's metrics to the loggers; None while it accumulates."""
    loop = trainer.fit_loop.epoch_loop
    return None if loop._should_accumulate() else loop._batches_that_stepped


def when_gradients_are_computed(loss: Tensor, action: Callable[[], None]) -> None:
    """Run ``action`` at the end of ``loss``'s backward pass, just before torch's DDP wrapper waits for its buckets."""
    # Final callbacks run in the order in which they were queued, and nothing is queued before the root's.
    loss.register_hook(lambda _: Variable._execution_engine.queue_callback(action))


def wrap_buffer_broadcast(patches: Patches, model: DistributedDataParallel, wrapper: Callable[..., Any]) -> None:
    """Wrap the broadcast of buffers with which torch's DDP wrapper begins a forward pass."""
    patches.wrap(model, "_sync_buffers", wrapper)


def has_comm_hook(wrapper: DistributedDataParallel) -> bool:
    return "comm_hook" in wrapper._get_ddp_logging_data()
