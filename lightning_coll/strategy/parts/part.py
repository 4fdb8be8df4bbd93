"""The base of the strategy's parts."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

STATE_KEY = "lightning_coll"
"""The one checkpoint key that is ours. Each part keeps its state under a name of its own inside it."""


class Part:
    """One concern of the strategy. Hooks are listed in the order of a run.

    A part is built with the strategy and pickled with it under spawn, so ``__init__`` holds plain data only. Every
    hook from ``before_process_group`` on runs again for each ``fit``, ``validate``, ``test`` and ``predict``.
    """

    def __init__(self, strategy: "CollStrategy") -> None:
        self.strategy = strategy
        self.options = strategy.options

    @property
    def trainer(self) -> Trainer:
        assert self.strategy.lightning_module is not None
        return self.strategy.lightning_module.trainer

    def configure_launcher(self) -> None:
        """In ``Trainer.__init__``, after Lightning has picked its cluster environment and launcher."""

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

        Runs on every rank, also after teardown. If ``strategy.failing``, it may run on one rank alone.
        """

    def on_exception(self, exception: BaseException) -> None:
        """This rank is failing, perhaps alone: no collectives."""

    def teardown(self) -> None:
        """Undo everything, in reverse order of parts. Also runs after a failure at any point: no collectives."""
