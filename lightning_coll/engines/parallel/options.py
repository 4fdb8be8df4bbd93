"""What the data-parallel core is told: the user's options, and the habits of the loop that drives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_coll.engines.parallel.buckets import USUAL_MB


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """``CollStrategy`` documents and checks them."""

    grad_sync: str = "all_reduce"
    shard_gradients: bool = True
    bucket_mb: float | None = None
    compression: str | None = None
    powersgd_rank: int = 4
    overlap_param_gather: bool = False
    elementwise_optimizers: Sequence[str] | None = None
    whole_tensor_optimizers: Sequence[str] | None = None
    master_weights: bool = False
    sync_every: int = 16
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    outer_delay: int = 0
    sites: Sequence[str] | None = None
    invariant: bool = False
    loss_weight_key: str | None = None
    broadcast_buffers: bool = True
    find_unused_parameters: bool = True
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    ddp_kwargs: Mapping[str, Any] | None = None

    @property
    def has_own_buffers(self) -> bool:
        """Whether each rank keeps buffers of its own. Under ``invariant`` they stay equal with no broadcast."""
        return not (self.invariant or (self.ddp_kwargs or {}).get("forward_sync_buffers", self.broadcast_buffers))

    def wrapper_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "bucket_cap_mb": self.bucket_mb or USUAL_MB,
            "find_unused_parameters": self.find_unused_parameters and not self.static_graph,  # that finds them itself
            "gradient_as_bucket_view": self.gradient_as_bucket_view,
            "static_graph": self.static_graph,
        }
        if not self.broadcast_buffers:  # newer versions of torch warn of the keyword
            arguments["broadcast_buffers"] = False
        return arguments | dict(self.ddp_kwargs or {})


@dataclass(kw_only=True)
class LoopTraits:
    """The defaults describe a loop with one backward pass per batch, which does not look at gradients."""

    is_manual: Callable[[], bool] = bool  # always False
    """Whether user code runs any passes and steps that it likes, and may assign gradients. It may change any time."""
    shards_when_manual: bool = False
    """Whether such a loop too has sharded gradients, which are gathered when it uses one."""
    shares_outsiders: bool = True
    """Whether a tensor that only an optimizer knows of is broadcast and averaged, or stays each rank's own."""
    own_backward: bool = False
    """The ``run`` given to ``backward`` is user code, which may read gradients once ``loss.backward()`` returns."""
    reads_each_pass: bool = False
    """Averaged gradients are read after every backward pass, even under ``no_sync``."""
    gradient_readers: Sequence[str] = ()
    """The names of code that reads gradients in every step, for which they are kept whole."""
    is_failing: Callable[[], bool] = bool
    """Whether an exception has left this rank without the others."""
    moving_averages: Callable[[], Mapping[str, Tensor]] = dict
    """The parameters and buffers of any averaged copies of the module, under names that last from run to run."""
