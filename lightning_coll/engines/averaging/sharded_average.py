"""An exponential moving average of a module, of which each rank keeps 1/W.

A rank averages the elements that its optimizer updates, so it needs neither a message nor a gathered weight. Other
parameters are cut evenly. Buffers may differ between ranks, so each rank averages all of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_coll.engines.averaging.pieces import Piece, copy_overlap, dense_strides, join
from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.layout import Layout, split
from lightning_coll.engines.parallel.masters import Masters, needs_master
from lightning_coll.engines.parallel.replicas import shared_parameters
from lightning_coll.engines.parallel.shardable import is_plain
from lightning_coll.errors import ConfigError

_UPDATE_ELEMENTS = 2**22
"""Bounds the temporaries of an update."""


@dataclass(eq=False)
class _Entry(Piece):
    """One tensor's piece. Whatever is ``None`` lies in the module, so both values can be read at any moment."""

    average: Tensor | None = None
    trained: Tensor | None = None
    masters: Masters | None = None

    def read_average(self) -> Tensor:
        return self.read() if self.average is None else self.average

    def read_trained(self) -> Tensor:
        if self.trained is not None:
            return self.trained
        if self.masters is None:
            return self.read()
        # Another span is that of an earlier fit, until this one's first update.
        is_held = self.span and self.masters.owned(self.tensor) in (None, self.span)
        return self.masters.read(self.tensor, self.span) if is_held else self.read().float()


class ShardedAverage:
    """Every rank calls the same methods in the same order. ``core`` is the module's, or ``None`` on a lone device."""

    def __init__(
        self, module: nn.Module, rank: int, world: int, use_buffers: bool, device: torch.device | None
    ) -> None:
        self.module, self._rank, self._world = module, rank, world
        self._use_buffers, self._device = use_buffers, device
        self.count = 0
        """The updates so far."""
        self.moves = 0
        """How often elements have changed their owners."""
        self.is_torn = False
        """An update has begun and not ended."""
        self.is_swapped = False
        """The module may hold other weights than the trained ones."""
        self._entries: dict[str, _Entry] = {}
        self._plan: list[tuple[str, torch.Size, int | None]] = []

    # Training

    @torch.inference_mode(False)
    def restart(self, core: DataParallel | None, count: int = 0, saved: Mapping[str, Any] | None = None) -> None:
        """Take the module's weights as the average. If it has loaded them from ``saved``, that may have more bits."""
        self._entries, self._plan, self.count = {}, [], count
        self._follow(core)
        for name, entry in self._entries.items() if saved else ():
            value = (saved or {}).get(name)
            if isinstance(value, Tensor) and value.shape == entry.shape:
                exact, loaded = entry.part_of(value), entry.part_of(entry.tensor)
                if torch.equal(exact.to(loaded), loaded):  # else a hook has changed it on the way
                    entry.average = self._own_copy(exact, _wide(torch.promote_types(exact.dtype, loaded.dtype)))

    @torch.inference_mode(False)
    def update(self, core: DataParallel | None, decay: float) -> None:
        """The first update copies. It communicates only if the optimizer's shards have changed since the last."""
        if core is not None and core.options.compression:  # even a rank's own weights change as they are sent
            core.finish_weights()
        with torch._C.DisableTorchFunctionSubclass():  # a rank's own weights need not wait for the others'
            if not self.count:
                self.is_torn = True
                self.restart(core)
            else:
                self._follow(core)
                self.is_torn = True
                self._blend(decay)
        self.count, self.is_torn = self.count + 1, False

    def _blend(self, decay: float) -> None:
        """With torch's operations in its order, and no fused multiply-add: the bits do not depend on the cuts."""
        floats = []
        for entry in self._entries.values():
            if not entry.span:
                continue
            average = entry.read_average()
            if not (self._use_buffers or isinstance(entry.tensor, nn.Parameter)):
                average.copy_(entry.read())
            elif _is_float(average.dtype):
                floats.append(entry)
            else:
                average.copy_(decay * average + (1 - decay) * entry.read().to(average.device))
        for run in split([len(entry.span) for entry in floats], _UPDATE_ELEMENTS):
            averages = [floats[i].read_average() for i in run]
            news = [floats[i].read_trained().to(average) for i, average in zip(run, averages, strict=True)]
            torch._foreach_mul_(averages, decay)
            torch._foreach_add_(averages, torch._foreach_mul(news, 1 - decay))

    # Standing in for the model

    @torch.inference_mode(False)
    def swap_in(self, core: DataParallel | None) -> None:
        """Give the module the average. Each rank keeps only its share of the trained weights. Collective."""
        if core is not None:
            core.finish_weights()
        if not self.is_swapped:
            self._follow(core)
        self.is_swapped = True
        for entry in self._entries.values():
            entry.trained = self._own_copy(entry.read_trained())
            entry.write(entry.read_average(), entry.span.start)
            if entry.read_average().dtype == entry.tensor.dtype:
                entry.average = None
        self._spread("swap to the averaged weights")

    @torch.inference_mode(False)
    def swap_out(self) -> None:
        """Give the module its trained weights again. Collective."""
        buffers = dict(self.module.named_buffers())
        for name, entry in reversed(list(self._entries.items())):  # two tensors may share their memory
            entry.tensor = buffers.get(name, entry.tensor)
            if entry.tensor.shape != entry.shape:  # a cache that validation has grown
                del self._entries[name]
                continue
            if entry.average is None:
                entry.average = self._own_copy(entry.read())
            entry.write(entry.read_trained(), entry.span.start)
            entry.trained = None
        self._spread("swap to the trained weights")
        self.is_swapped = False

    @torch.inference_mode(False)
    def finish(self, core: DataParallel | None) -> None:
        """Give the module the average for good, and leave the device. Collective."""
        self.swap_in(core)
        if core is not None and core.masters is not None:
            own = {entry: entry.read_average() for entry in self._entries.values() if entry.masters is not None}
            for piece, start, values in join(own, self._world, "the masters' share of the averaged weights"):
                core.masters.write(piece.tensor, start, values)
        for entry in self._entries.values():
            entry.average, entry.trained = entry.read_average().to("cpu", copy=True), None
        self.is_swapped = False

    def _spread(self, call: str) -> None:
        own = {entry: entry.read() for entry in self._entries.values() if entry.is_cut and self._world > 1}
        for piece, start, values in join(own, self._world, call):
            piece.write(values, start)

    # Checkpoints

    def averaged_state(self) -> dict[str, Any]:
        """The module's state dict with the average; valid on the first rank. Collective."""
        return self._state(_Entry.read_average, "gather of the averaged weights")

    def trained_state(self) -> dict[str, Any]:
        """The same with the trained weights, for a save while some rank ``is_swapped``."""
        return self._state(_Entry.read_trained, "gather of the trained weights")

    def buffers(self) -> dict[str, Tensor]:
        """The averages that are not sharded, as views."""
        return {name: e.shaped(e.read_average()) for name, e in self._entries.items() if not e.is_cut}

    @torch.inference_mode(False)
    def _state(self, read: Callable[[_Entry], Tensor], call: str) -> dict[str, Any]:
        own = {entry: read(entry) for entry in self._entries.values()}
        kept = own.items() if self._rank == 0 else ()
        whole = {entry: values.new_empty(entry.shape.numel(), device="cpu") for entry, values in kept}
        for piece, start, values in join(own, self._world, call):
            if piece in whole:
                copy_overlap(whole[piece], 0, values, start)
        live = _tensors(self.module)  # a buffer may have been replaced since the last update
        stand_ins = {
            id(live[name]): entry.shaped(whole[entry])
            for name, entry in self._entries.items()
            if entry in whole and name in live and live[name].shape == entry.shape
        }
        with _standing_in(self.module, stand_ins):  # its own method knows its ties, hooks and extra state
            return self.module.state_dict()

    # Who keeps what

    def _follow(self, core: DataParallel | None) -> None:
        """Match the module's tensors and the optimizer's shards as they are now. A new tensor starts at its value."""
        tensors, shared = _tensors(self.module), shared_parameters(self.module)
        places = core.bucketed.reducer.buckets.places if core and core.bucketed and core.bucketed.update else {}
        plan = [(n, t.shape, places[t][0].index if t in places else None) for n, t in tensors.items() if t in shared]
        entries = dict(self._entries) if plan == self._plan else self._cut(tensors, plan, places)
        for name, tensor in tensors.items():
            entry = entries.get(name)
            if entry is None or entry.shape != tensor.shape:
                entry = entries[name] = _Entry(
                    tensor, tensor.shape, dense_strides(tensor), range(tensor.numel()), False
                )
            has_master = isinstance(tensor, nn.Parameter) and needs_master(tensor)
            entry.tensor, entry.masters = tensor, core.masters if core and has_master else None
            dtype = _wide(tensor.dtype)
            if entry.average is None:
                entry.average = self._own_copy(entry.read_trained(), dtype)
            entry.average = entry.average.to(self._device or tensor.device, dtype)
        self.moves += plan != self._plan and bool(self._plan)
        self._entries, self._plan = {name: entries[name] for name in tensors}, plan

    def _cut(
        self,
        tensors: Mapping[str, Tensor],
        plan: list[tuple[str, torch.Size, int | None]],
        places: Mapping[Tensor, tuple[Bucket, int]],
    ) -> dict[str, _Entry]:
        """New entries for the shared parameters, with the average so far. Collective, if there is one."""
        loose = {name: shape.numel() for name, shape, bucket in plan if bucket is None}
        layout = Layout.of(list(loose.values()), self._world)
        spans = {name: layout.owned(i, self._rank) for i, name in enumerate(loose)}
        entries = {name: entry for name, entry in self._entries.items() if not entry.is_cut}
        by_tensor = {entry.tensor: entry for entry in self._entries.values()}  # pruning renames a parameter
        heirs: dict[_Entry, _Entry] = {}
        for name, shape, _ in plan:
            tensor = tensors[name]
            old = by_tensor.get(tensor, self._entries.get(name))
            if name in spans:
                span, strides = spans[name], dense_strides(tensor)
            else:
                bucket, i = places[tensor]
                span, strides = bucket.owned[i], bucket.strides[i]
            entry = entries[name] = _Entry(tensor, shape, strides, span or range(0), True)
            if old is not None and old.shape == shape and old not in heirs:
                heirs[old] = entry
        own = {old: old.read_average() for old in self._entries.values() if old in heirs}
        for old, values in own.items():
            # In another memory format, the new piece is scattered over the whole tensor.
            heir = heirs[old]
            heir.average = values.new_empty(len(heir.span) if heir.strides == old.strides else old.shape.numel())
        for piece, start, values in join(own, self._world, "new shards of the averaged weights"):
            heir = heirs[piece]
            if heir.strides == piece.strides:
                copy_overlap(heir.read_average(), heir.span.start, values, start)
                continue
            copy_overlap(heir.read_average(), 0, values, start)
            if start + len(values) == piece.shape.numel():
                heir.average = heir.part_of(piece.shaped(heir.read_average())).clone()
        return entries

    def _own_copy(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return values.to(self._device or values.device, dtype, copy=True)


def _is_float(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def _wide(dtype: torch.dtype) -> torch.dtype:
    """In 16 bits, a step of a thousandth is rounded away."""
    return torch.promote_types(dtype, torch.float32) if _is_float(dtype) else dtype


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those that are averaged. Quantized weights and sparse buffers stay as they are."""
    found: dict[str, Tensor] = {}
    for name, param in module.named_parameters():
        if is_plain(param) and _is_float(param.dtype):
            found[name] = param
        elif param.requires_grad:
            raise ConfigError(
                f"{name!r} is trained but is not a dense tensor of 16 bits or more, so its moving average cannot be "
                "sharded. Use Lightning's EMAWeightAveraging."
            )
    for name, buffer in module.named_buffers():
        is_float8 = buffer.is_floating_point() and not _is_float(buffer.dtype)
        if is_plain(buffer) and not (buffer.is_quantized or is_float8):
            found[name] = buffer
    return found


@contextmanager
def _standing_in(module: nn.Module, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """Through the module's tables: giving a parameter data of another dtype would detach torch's wrapper from it."""
    tables: list[Any] = [table for owner in module.modules() for table in (owner._parameters, owner._buffers)]
    slots = [(table, key, tensor) for table in tables for key, tensor in table.items() if id(tensor) in stand_ins]
    try:
        for table, key, tensor in slots:
            value = stand_ins[id(tensor)]
            table[key] = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        yield
    finally:
        for table, key, tensor in slots:
            table[key] = tensor
