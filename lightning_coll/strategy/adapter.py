"""The base of the adapters, each of which connects one engine to the Trainer."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_coll.strategy.context import RunContext


class Adapter:
    """Hooks are listed in the order of a run. Those that Lightning lacks are in ``context.events``.

    An adapter is built with the strategy and pickled with it under spawn, so ``__init__`` holds plain data only. Every
    hook from ``before_process_group`` on runs again for each ``fit``, ``validate``, ``test`` and ``predict``.
    """

    def __init__(self, context: RunContext) -> None:
        self.context, self.options = context, context.options

    @property
    def trainer(self) -> Trainer:
        return self.context.trainer

    def configure_launcher(self, ddp: DDPStrategy) -> None:
        """In ``Trainer.__init__``, once the cluster environment and the launcher are chosen."""

    def before_process_group(self) -> None:
        """In each rank's process, before the device is bound. Ranks are known."""

    def after_process_group(self) -> None:
        """Collectives work from here on."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """On every rank, before Lightning reads ``checkpoint``, which may be a stock one and may be changed."""

    def before_setup(self) -> None:
        """The model is configured but not yet on its device, and has no optimizers."""

    def after_setup(self) -> None:
        """The model is on its device and, when fitting, has its optimizers."""

    def process_dataloader(self, dataloader: Any) -> Any:
        """Return the loader to use in ``trainer.state.stage``."""
        return dataloader

    def on_train_start(self) -> None:
        """After the callbacks' and the module's hook of this name, as are the four below."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Right before ``training_step``."""

    def on_evaluation_start(self) -> None:
        """Validation (the sanity check too), test or prediction starts."""

    def on_evaluation_end(self) -> None:
        """Validation, test or prediction has ended."""

    def on_train_end(self) -> None:
        """Training has ended in good order."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add tensors and built-in types to ``checkpoint[STATE_KEY]``; rank 0's are written.

        Runs on every rank, also after teardown. If ``context.failing``, it may run on one rank alone.
        """

    def on_exception(self, exception: BaseException) -> None:
        """This rank has an exception. If ``context.failing`` it may be the only one: no collectives."""

    def teardown(self) -> None:
        """Undo everything, in reverse order of adapters. Also runs after a failure at any point: no collectives."""
