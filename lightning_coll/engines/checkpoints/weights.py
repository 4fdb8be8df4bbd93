"""Finds weights that would make a checkpoint worthless: those that are not finite, or not the ones in training."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


@torch.no_grad()
def find_non_finite(module: nn.Module) -> set[tuple[str, str]]:
    """Pairs of a name and ``"NaN"`` or ``"infinity"``. Buffers may hold infinity: masks and running extremes do."""
    extremes: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    parameters = dict(module.named_parameters())
    for name, tensor in (*parameters.items(), *_saved_buffers(module)):
        if not _can_be_checked(tensor):
            continue
        values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        if values.is_floating_point():
            # One pass, with no temporary and no overflow. NaN reaches both extremes.
            pair = torch.aminmax(values.float() if values.element_size() == 1 else values)
            extremes[tensor.device][name] = torch.stack(pair)
    found = set()
    for pairs in extremes.values():
        for name, (least, most) in zip(pairs, torch.stack(list(pairs.values())).tolist(), strict=True):
            if math.isnan(most):
                found.add((name, "NaN"))
            elif name in parameters and (math.isinf(least) or math.isinf(most)):
                found.add((name, "infinity"))
    return found


def _saved_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """``state_dict`` would tell too, but it runs the user's hooks."""
    for prefix, owner in module.named_modules():
        for name, buffer in owner.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in owner._non_persistent_buffers_set:
                yield name, buffer


def _can_be_checked(tensor: Tensor) -> bool:
    """Frozen, quantised weights are subclasses that implement few operations."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout is not torch.strided or not tensor.numel():
        return False
    return tensor.requires_grad or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


class WeightChecksum:
    """Tells later whether weights or buffers were swapped, as for their moving average. Taking it waits for no GPU."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._sums = self._measure()

    def has_changed(self) -> bool:
        sums = self._measure()
        return len(sums) != len(self._sums) or not all(map(torch.equal, sums, self._sums))

    @torch.no_grad()
    def _measure(self) -> list[Tensor]:
        # Version counters would be cheaper, but swaps go through ``.data``, which has a counter of its own.
        weights: list[Tensor] = [
            one for one in self._module.parameters() if one.requires_grad and not nn.parameter.is_lazy(one)
        ]
        if not dist.is_initialized() or dist.get_rank() == 0:  # its buffers are saved, and replace the other ranks'
            buffers = (one for _, one in _saved_buffers(self._module) if _can_be_checked(one) and not one.is_quantized)
            weights += [one.float() if one.element_size() == 1 else one for one in buffers]
        return [one.sum(dtype=torch.promote_types(one.dtype, torch.float32)).nan_to_num() for one in weights]
