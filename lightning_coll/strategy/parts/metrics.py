"""Exact reductions behind self.log, self.all_gather and the reductions of the strategy."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from lightning_coll.strategy.parts.part import Part


class Metrics(Part):
    """Exact reductions behind self.log, self.all_gather and the reductions of the strategy."""

    def reduce(self, tensor: Any, group: Any, reduce_op: Any) -> Any:
        return DDPStrategy.reduce(self.strategy, tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any, sync_grads: bool) -> Tensor:
        return DDPStrategy.all_gather(self.strategy, tensor, group, sync_grads)
