"""A module's buffers as they were at the last optimizer step, for checkpoints that are taken before the next."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

_LARGE = 2**20
"""Integer and boolean buffers beyond this many elements are masks or packed weights, which no forward pass changes."""


class WindowBuffers:
    """A resumed run trains the open window again, which would apply its BatchNorm updates twice."""

    def __init__(self, module: nn.Module) -> None:
        self._places = {
            f"{prefix}.{name}".lstrip("."): (owner, name)
            for prefix, owner in module.named_modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if name not in owner._non_persistent_buffers_set
            and not nn.parameter.is_lazy(buffer)
            and (buffer.is_floating_point() or buffer.numel() <= _LARGE)
        }
        self._copies: dict[str, Tensor] = {}

    @torch.no_grad()
    def take(self) -> None:
        """Copy them, with one kernel for each dtype and no wait for the device."""
        alike: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for key, buffer in self._live().items():
            copy = self._copies.get(key)
            if copy is None or (copy.shape, copy.dtype, copy.device) != (buffer.shape, buffer.dtype, buffer.device):
                self._copies[key] = buffer.clone()
            else:
                copies, buffers = alike[buffer.dtype, buffer.device]
                copies.append(copy)
                buffers.append(buffer)
        for copies, buffers in alike.values():
            torch._foreach_copy_(copies, buffers)

    def changed(self) -> dict[str, Tensor]:
        """The copies of those that have changed since, on the CPU."""
        live = self._live()
        return {
            key: copy.to("cpu", copy=True)
            for key, copy in self._copies.items()
            if key in live and not torch.equal(copy, live[key].to(copy.device))
        }

    def _live(self) -> dict[str, Tensor]:
        found = {key: owner._buffers.get(name) for key, (owner, name) in self._places.items()}
        return {key: buffer for key, buffer in found.items() if buffer is not None and buffer.layout == torch.strided}


@torch.no_grad()
def put_back(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Write what `WindowBuffers.changed` gave into ``module``."""
    for key, buffer in module.named_buffers():
        if key in saved and saved[key].shape == buffer.shape:
            buffer.copy_(saved[key])
