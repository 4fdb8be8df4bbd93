"""One object per way of keeping the ranks' models in step."""

from typing import TYPE_CHECKING

from lightning_coll.strategy.modes.all_reduce import AllReduce
from lightning_coll.strategy.modes.base import GradientMode
from lightning_coll.strategy.modes.invariant import InvariantAllReduce, InvariantReduceScatter
from lightning_coll.strategy.modes.local_sgd import LocalSGD
from lightning_coll.strategy.modes.low_rank import LowRankAllReduce
from lightning_coll.strategy.modes.reduce_scatter import ReduceScatter
from lightning_coll.strategy.modes.torch_ddp import TorchDDP

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

_MODES = {"all_reduce": AllReduce, "reduce_scatter": ReduceScatter, "local_sgd": LocalSGD, "torch_ddp": TorchDDP}
_INVARIANT = {"all_reduce": InvariantAllReduce, "reduce_scatter": InvariantReduceScatter}


def choose_mode(strategy: "CollStrategy") -> GradientMode:
    options = strategy.options
    if options.compression == "powersgd":
        return LowRankAllReduce(strategy)
    return (_INVARIANT if options.invariant else _MODES)[options.grad_sync](strategy)
