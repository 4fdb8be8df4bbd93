"""What any adapter may know of the run."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.options import Options
from lightning_coll.strategy.loop_events import LoopEvents
from lightning_coll.strategy.patches import Patches


class RunContext:
    """It leads to no adapter: what one needs of another is an argument of its constructor."""

    is_failing: Callable[[], bool]

    def __init__(self, ddp: DDPStrategy, options: Options) -> None:
        self._ddp, self.options = ddp, options
        self.patches = Patches()
        """Undone at the end of the run."""
        self.stopping = False
        """All ranks have agreed to stop, so that collectives still work while the exception travels."""
        self.in_exception_hooks = False
        """From an exception until the teardown has ended."""
        self._events: LoopEvents | None = None

    @property
    def events(self) -> LoopEvents:
        self._events = self._events or LoopEvents(self.trainer, self.patches)
        return self._events

    def end_run(self) -> None:
        self._events = None
        self.patches.undo()

    @property
    def has_trainer(self) -> bool:
        """Not before the Trainer's first run."""
        return self._ddp.lightning_module is not None

    @property
    def module(self) -> LightningModule:
        assert self._ddp.lightning_module is not None
        return self._ddp.lightning_module

    @property
    def trainer(self) -> Trainer:
        return self.module.trainer

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._ddp.optimizers

    @property
    def precision(self) -> Precision:
        """Also for a module that was only connected, which leads to no Trainer."""
        return self._ddp.precision_plugin

    @property
    def rank(self) -> int:
        return self._ddp.global_rank

    @property
    def world_size(self) -> int:
        return self._ddp.world_size

    @property
    def device(self) -> torch.device:
        return self._ddp.root_device

    @property
    def control(self) -> ControlChannel:
        return groups.world.control

    @property
    def failing(self) -> bool:
        """Whether an exception has left this rank without the others, so that no collective may be called.

        After a caught exception, the first read may wait for them: read it only where a collective would follow.
        """
        return self.is_failing()

    @property
    def cut_off(self) -> bool:
        """Whether this rank is failing, or has no process group. Read it only where a collective would follow."""
        if not dist.is_initialized() or self.failing:
            return True
        groups.attach()  # outside a run, the default group may be one that user code has made
        return False
