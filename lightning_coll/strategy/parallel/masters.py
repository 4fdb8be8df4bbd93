"""Takes note of float32 weights before Lightning rounds them to bf16. ``DataParallel`` does the rest."""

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
