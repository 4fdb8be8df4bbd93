"""Takes note of float32 weights before Lightning rounds them, and keeps hooks from saving the rounded ones."""

from lightning.pytorch.strategies import DDPStrategy
from typing_extensions import override

from lightning_coll.engines.parallel.masters import check_precision, masters_of
from lightning_coll.strategy.adapter import Adapter


class MastersAdapter(Adapter):
    @override
    def configure_launcher(self, ddp: DDPStrategy) -> None:
        if self.options.master_weights:
            check_precision(ddp.precision_plugin.precision)

    @override
    def on_load_checkpoint(self, checkpoint: dict) -> None:
        if self.options.master_weights:
            masters_of(self.context.module).watch(self.context.module)

    @override
    def before_setup(self) -> None:
        if self.options.master_weights:
            masters_of(self.context.module).seed(self.context.module)

    @override
    def on_save_checkpoint(self, checkpoint: dict) -> None:
        """A hook may have put in ``module.state_dict()``, and on the first rank alone."""
        if not self.options.master_weights:
            return
        masters = masters_of(self.context.module)
        found = bool(masters.keys_of_weights(checkpoint))
        if masters.cuts:
            found = not self.context.cut_off and bool(self.context.control.all_max("masters to save", [found])[0])
        if found:
            masters.put_in(checkpoint)
