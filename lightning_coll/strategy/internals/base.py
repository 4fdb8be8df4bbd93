"""``DDPStrategy``, with public names for the private ones that the strategy needs."""

from datetime import timedelta

from lightning.pytorch.strategies import DDPStrategy


class DDPBase(DDPStrategy):
    def on_launcher_configured(self) -> None:
        """Called in ``Trainer.__init__``, once Lightning has picked its launcher."""

    def set_group_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        self.on_launcher_configured()
