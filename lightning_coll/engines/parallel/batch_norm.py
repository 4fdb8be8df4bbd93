"""BatchNorm's running statistics, folded in the global order of micro-batches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_coll.comm.backend import Communicator

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class OrderedStatistics:
    """In training, each layer updates blank statistics; ``collect`` fetches all ranks', and ``fold`` applies them.

    The real ones hold still until the step's last micro-batch, or code that reads them would see the world size.
    From zero, ``n`` calls with momentum ``m`` leave ``b``. From ``r`` they would have left ``(1 - m)**n * r + b``.
    """

    def __init__(self, module: nn.Module, comm: Communicator) -> None:
        self._comm = comm
        self.order: Sequence[int] | None = None
        """The ranks that count in the next ``collect``, in the order of their micro-batches. None for all."""
        layers = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.running_mean is not None]
        self._blanks = {m: {name: torch.zeros_like(getattr(m, name)) for name in _STATISTICS} for m in layers}
        self._real: dict[nn.Module, dict[str, Any]] = {}
        self._hooks: list[Any] = []
        self._kinds: dict[torch.dtype, list[_BatchNorm]] = defaultdict(list)
        self._momenta: dict[tuple, Tensor] = {}
        self._collected: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for layer in layers:
            self._kinds[self._blanks[layer]["running_mean"].dtype].append(layer)

    def divert(self) -> None:
        """Start a micro-batch. The hooks last no longer, so copies of the module never inherit them."""
        for layer in self._blanks:
            self._hooks.append(layer.register_forward_pre_hook(self._swap_in))
            self._hooks.append(layer.register_forward_hook(self._swap_out, always_call=True, prepend=True))

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @torch.no_grad()
    def collect(self) -> None:
        """End a micro-batch."""
        order, self.order = self.order, None
        for dtype, layers in self._kinds.items():
            blanks = [self._blanks[layer] for layer in layers]
            mine = torch.stack(_flatten(blanks))
            everyone = mine.expand(self._comm.size, *mine.shape).clone(memory_format=torch.contiguous_format)
            self._comm.all_gather(everyone.view(-1), "BatchNorm statistics").wait()
            self._collected[dtype] += everyone.unbind() if order is None else [everyone[rank] for rank in order]
            torch._foreach_zero_([tensor.data for blank in blanks for tensor in blank.values()])

    @torch.no_grad()
    def fold(self) -> None:
        for dtype, layers in self._kinds.items():
            self._fold(layers, self._collected.pop(dtype))

    def forget(self) -> None:
        """Drop the micro-batches of a step that was never taken."""
        self._collected.clear()

    def _fold(self, layers: list[_BatchNorm], everyone: list[Tensor]) -> None:
        real = [{name: getattr(layer, name) for name in _STATISTICS} for layer in layers]
        values, seen = _flatten(real)
        momentum, dtype = self._momentum(layers, values), real[0]["running_mean"].dtype
        for update, calls in everyone:
            seen = seen + calls
            cumulative = values + (update - values) * calls / seen.clamp(min=1)
            # Rounded after each micro-batch, as it is when one rank does them all.
            values = torch.where(momentum < 0, cumulative, (1 - momentum) ** calls * values + update).to(dtype).double()
        sizes = [2 * layer.num_features for layer in layers]
        for statistics, both, count in zip(real, values.split(sizes), seen.split(sizes), strict=True):
            torch._foreach_copy_([tensor.data for tensor in statistics.values()], [*both.chunk(2), count[0]])

    def _momentum(self, layers: list[_BatchNorm], like: Tensor) -> Tensor:
        """Per element; -1 stands for a cumulative average."""
        key = tuple((-1.0 if m.momentum is None else m.momentum, 2 * m.num_features) for m in layers)
        if key not in self._momenta:
            self._momenta = dict(list(self._momenta.items())[-4:])  # a schedule makes new ones for ever
            self._momenta[key] = torch.cat([like.new_full((size,), value) for value, size in key])
        return self._momenta[key]

    def _swap_in(self, layer: Any, _inputs: Any) -> None:
        if layer.training and layer in self._blanks:
            self._real[layer] = {name: layer._buffers[name] for name in _STATISTICS}
            layer._buffers.update(self._blanks[layer])

    def _swap_out(self, layer: Any, *_: Any) -> None:
        layer._buffers.update(self._real.pop(layer, {}))


def _flatten(statistics: list[dict[str, Tensor]]) -> tuple[Tensor, Tensor]:
    """All means and variances, and beside each its layer's count of batches."""
    values = [layer[name] for layer in statistics for name in _STATISTICS[:2]]
    counts = [layer["num_batches_tracked"].expand(2 * len(layer["running_mean"])) for layer in statistics]
    return torch.cat(values).double(), torch.cat(counts).double()
