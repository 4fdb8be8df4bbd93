"""``DDPStrategy``, with public names for the private ones that the strategy needs."""

from datetime import timedelta
from typing import Any

from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel


class DDPBase(DDPStrategy):
    def on_launcher_configured(self) -> None:
        """Called in ``Trainer.__init__``, once Lightning has picked its launcher."""

    def set_group_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def wrap_in_ddp(self, arguments: dict[str, Any]) -> DistributedDataParallel:
        """As ``configure_ddp``, but the communication hook is registered on any device."""
        assert self.model is not None
        self._ddp_kwargs = arguments
        self.model = wrapper = self._setup_model(self.model)
        _register_ddp_comm_hook(wrapper, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)
        return wrapper

    def move_optimizers_to_device(self) -> None:
        _optimizers_to_device(self.optimizers, self.root_device)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        self.on_launcher_configured()
