"""Keeps buffers from depending on the number of ranks, and refuses what would."""

from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor, nn

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel.batch_norm import OrderedStatistics
from lightning_coll.engines.parallel.digest import tensor_digest
from lightning_coll.engines.parallel.replicas import SharedBuffers
from lightning_coll.errors import ConfigError

# Comparing the buffers' values waits for the GPU, so later batches compare version counters alone.
_THOROUGH_BATCHES = 2


def refuse(cause: str, way_out: str) -> NoReturn:
    raise ConfigError(f"deterministic='invariant' cannot hold with {cause}. {way_out}, or use deterministic=True.")


def require_equal_buffers(buffers: SharedBuffers, control: ControlChannel) -> None:
    """For buffers that are not to be broadcast."""
    own = {name: tensor_digest(buffer) for name, buffer in buffers.named().items()}
    everyone = control.gather("comparison of buffers", own)
    if names := [name for name in own if any(other.get(name) != own[name] for other in everyone)]:
        refuse(f"broadcast_buffers=False and buffers that differ by rank: {', '.join(names)}", "Remove that option")


class InvariantBuffers:
    """BatchNorm's statistics are folded in the global order of micro-batches. No other buffer may change in one."""

    def __init__(self, module: nn.Module, comm: Communicator) -> None:
        for name, layer in module.named_modules():
            if isinstance(layer, nn.SyncBatchNorm):
                refuse(f"SyncBatchNorm ({name!r}), which pools one batch from each rank", "Use plain BatchNorm")
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                way_out = "Limit the norms of all rows in on_before_optimizer_step"
                refuse(f"max_norm ({name!r}), which rewrites the rows that each rank looks up", way_out)
        self.statistics = OrderedStatistics(module, comm)
        self._batches = 0
        self._before: Mapping[str, tuple[Tensor, object]] = {}

    def begin_batch(self, buffers: SharedBuffers) -> None:
        self._batches += 1
        self._before = {name: (buffer, self._state(buffer)) for name, buffer in buffers.named().items()}
        self.statistics.divert()

    def end_backward(self, buffers: SharedBuffers, accumulating: bool) -> None:
        self.statistics.stop()
        if changed := [name for name, b in buffers.named().items() if name in self._before and self._differs(name, b)]:
            refuse(
                f"buffers that change in training_step, since each rank sees other batches: {', '.join(changed)}",
                "Update them once per step, in on_before_optimizer_step",
            )
        self.statistics.collect()
        if not accumulating:
            self.statistics.fold()

    def _differs(self, name: str, buffer: Tensor) -> bool:
        before, state = self._before[name]
        if before is not buffer:  # a cache that is rebuilt with the same values is harmless
            return before.shape != buffer.shape or not torch.equal(before, buffer)
        return state != self._state(buffer)

    def _state(self, buffer: Tensor) -> object:
        if self._batches <= _THOROUGH_BATCHES:  # writes through .data leave the version alone
            return tensor_digest(buffer)
        return 0 if buffer.is_inference() else buffer._version
