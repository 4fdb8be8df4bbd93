"""Keeps a batch that runs only so that collectives meet out of a module's buffers and batch statistics."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class StandInLayers:
    """What of ``module`` a stand-in batch could change. Looked up once, as a rank may have one in each step."""

    def __init__(self, module: nn.Module) -> None:
        self._synced = [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]
        # Those of SyncBatchNorm must follow the other ranks' batches.
        self._owners = [one for one in module.modules() if one._buffers and not isinstance(one, nn.SyncBatchNorm)]
        self._is_inside = False

    @contextmanager
    def left_out(self, keep_buffers: bool, real: Sequence[int] | None = None) -> Iterator[None]:
        """Around a forward or backward pass, in a round whose ``real`` ranks have data. It may be nested."""
        with ExitStack() as stack:
            if not self._is_inside:
                self._is_inside = True
                stack.callback(setattr, self, "_is_inside", False)
                # Statistics of no samples at all would spoil a layer's buffers, so there it pools the stand-ins.
                idle = [layer for layer in self._synced if not _has_data(layer, real)]
                stack.enter_context(self._no_samples_pooled([layer for layer in self._synced if layer not in idle]))
                stack.enter_context(self._buffers_kept([*idle, *(self._owners if keep_buffers else ())]))
            yield

    @contextmanager
    def _buffers_kept(self, owners: Sequence[nn.Module]) -> Iterator[None]:
        places = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in owners
            for name, buffer in owner._buffers.items()
            if buffer is not None and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
        ]
        try:
            yield
        finally:
            for owner, name, buffer, before in places:
                now = owner._buffers.get(name)
                if now is None or now.shape != before.shape:  # a cache that has grown, with attributes to match
                    continue
                if now is buffer:
                    buffer.data.copy_(before)  # autograd may have saved it, and must see no change
                else:
                    owner._buffers[name] = before

    @contextmanager
    def _no_samples_pooled(self, layers: Sequence[nn.SyncBatchNorm]) -> Iterator[None]:
        """Each ``SyncBatchNorm`` joins its collectives with no samples, so that it pools the real batches alone."""
        inputs: list[Tensor] = []

        def withhold(layer: Any, args: tuple) -> tuple | None:
            inputs.append(args[0])
            return (args[0][:0], *args[1:])

        def normalize(layer: Any, _: tuple, empty: Tensor) -> Tensor:
            output = inputs.pop()
            if output.numel() > output.shape[1]:
                output = nn.functional.batch_norm(output, None, None, layer.weight, layer.bias, True, 0.0, layer.eps)
            return output + empty.sum().to(output.dtype)  # backward has a collective too

        with ExitStack() as hooks:
            for layer in layers:
                if layer.training and type(layer).forward is nn.SyncBatchNorm.forward:  # it is known to take none
                    hooks.enter_context(layer.register_forward_pre_hook(withhold))
                    hooks.enter_context(layer.register_forward_hook(normalize, prepend=True))
            yield


def _has_data(layer: nn.SyncBatchNorm, real: Sequence[int] | None) -> bool:
    if not real or layer.process_group is None:
        return real is None or bool(real)
    return not set(real).isdisjoint(dist.get_process_group_ranks(layer.process_group))
