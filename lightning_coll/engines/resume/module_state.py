"""What training changes in a module beside its weights: buffers, flags such as ``requires_grad``, and layers' hooks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_coll.engines.resume.rollback import as_numbers, has_words, word_sums

_MODE = ".training"
_is_training = attrgetter("training")
_HOOK_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LARGE = 2**20
"""Integer and boolean buffers beyond this many elements are masks or packed weights, which no forward pass changes."""


class BufferCopies:
    """The buffers at the last optimizer step. A resumed run repeats later batches, with their BatchNorm updates."""

    def __init__(self, module: nn.Module) -> None:
        self._places = {
            f"{prefix}.{name}".lstrip("."): (owner, name)
            for prefix, owner in module.named_modules()
            for name, buffer in (owner.named_buffers(recurse=False) if len(owner._buffers) else ())
            if name not in owner._non_persistent_buffers_set
            and not nn.parameter.is_lazy(buffer)
            and (buffer.is_floating_point() or buffer.numel() <= _LARGE)
        }
        self._copies: dict[str, Tensor] = {}

    def take(self) -> None:
        """Copy them, with one kernel for each dtype and no wait for the device."""
        if self._places:
            self._copy()

    @torch.no_grad()
    def _copy(self) -> None:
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

    def sums(self) -> dict[str, int]:
        """Of the buffers as they are now. It waits for the device."""
        live = {key: buffer for key, buffer in self._live().items() if has_words(buffer)}
        return dict(zip(live, as_numbers(word_sums(live.values())), strict=True))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the block, the layers have the copies for their buffers."""
        live = {key: buffer for key, buffer in self._live().items() if key in self._copies}
        try:
            self._bind({key: self._copies[key] for key in live})
            yield
        finally:
            self._bind(live)

    def _bind(self, buffers: Mapping[str, Tensor]) -> None:
        for key, buffer in buffers.items():
            owner, name = self._places[key]
            owner._buffers[name] = buffer

    def _live(self) -> dict[str, Tensor]:
        found = {key: owner._buffers[name] for key, (owner, name) in self._places.items() if name in owner._buffers}
        return {key: buffer for key, buffer in found.items() if buffer is not None and buffer.layout == torch.strided}


@torch.no_grad()
def set_buffers(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Write what `BufferCopies.changed` gave into ``module``."""
    for key, buffer in module.named_buffers() if saved else ():
        if key in saved and saved[key].shape == buffer.shape:
            buffer.copy_(saved[key])


def read_flags(module: nn.Module) -> dict[str, bool]:
    """What freezing, unfreezing and ``eval()`` change."""
    return {key: getattr(owner, name) for key, owner, name in _flags(module)}


def set_flags(module: nn.Module, values: Mapping[str, bool]) -> None:
    for key, owner, name in _flags(module) if values else ():
        if key in values:
            setattr(owner, name, values[key])


def without_modes(values: Mapping[str, bool]) -> dict[str, bool]:
    return {key: value for key, value in values.items() if not key.endswith(_MODE)}


class TrainingModes:
    """Which layers were in training mode at the last ``take``. Code that evaluates switches them for a while."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = {f"{key}{_MODE}": layer for key, layer in module.named_modules()}
        self.take()

    def take(self) -> None:
        self._taken = list(map(_is_training, self._layers.values()))

    def taken(self) -> dict[str, bool]:
        return dict(zip(self._layers, self._taken, strict=True))


def _flags(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    seen: set[int] = set()
    for key, owner in module.named_modules():  # one walk, with the names that named_parameters gives
        for name, parameter in owner._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                yield f"{key}.{name}.requires_grad" if key else f"{name}.requires_grad", parameter, "requires_grad"
        yield f"{key}{_MODE}", owner, "training"
        if isinstance(vars(owner).get("track_running_stats"), bool):
            yield f"{key}.track_running_stats", owner, "track_running_stats"


def count_hooks(module: nn.Module) -> dict[str, int]:
    return {name: len(ids) for name, _, ids in _hooks(module)}


def drop_surplus_hooks(module: nn.Module, counts: Mapping[str, int], among: range) -> None:
    """Where a layer has more hooks than in ``counts``, remove the oldest of those whose ids are ``among`` these."""
    for name, hooks, ids in _hooks(module):
        surplus = max(len(ids) - counts.get(name, 0), 0)
        for number in sorted(number for number in ids if number in among)[:surplus]:
            del hooks[number]


def _hooks(module: nn.Module) -> Iterator[tuple[str, dict[int, Any], list[int]]]:
    for name, layer in module.named_modules():
        for kind in _HOOK_KINDS:
            if hooks := vars(layer).get(kind):
                yield f"{name}.{kind}", hooks, [number for number, hook in hooks.items() if not _is_ours(hook)]


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("lightning_coll.")
