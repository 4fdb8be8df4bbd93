"""Lets torch's GradScaler work on gradients that it cannot see."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.backend import Wire
from lightning_coll.strategy.patches import Patches


def unscale_shards(
    scaler: Any, patches: Patches, wire: Wire, shards: Callable[[Optimizer], list[Tensor] | None]
) -> None:
    """Unscale and check ``shards(optimizer)`` unless that is None. An overflow in any shard counts on every rank."""

    def unscale(whole: Callable[..., Any], optimizer: Optimizer, inverse: Tensor, found: Tensor, *args: Any) -> Any:
        pieces = shards(optimizer)
        if pieces is None:
            return whole(optimizer, inverse, found, *args)
        for piece in pieces:
            torch._amp_foreach_non_finite_check_and_unscale_([piece], found, inverse)
        wire.all_reduce(found.view(1), "overflow check", dist.ReduceOp.MAX).wait()
        return {found.device: found}

    patches.wrap(scaler, "_unscale_grads_", unscale)
