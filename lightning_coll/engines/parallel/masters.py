"""Float32 masters of bf16 parameters: where they lie, and how they follow what user code does to the weights.

A master counts only where it rounds to its weight. Elsewhere user code has changed the weight, which then counts. That
is settled as late as possible, right before an update, so weights that are swapped out and back keep their low bits.
"""

import copy
from collections.abc import Iterable, Mapping, MutableMapping
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import replicas, state_gather, weight_guard
from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.shardable import is_plain
from lightning_coll.engines.parallel.sharded_state import fresh_tensor
from lightning_coll.errors import ConfigError
from lightning_coll.ranks import get_global_rank

_CHUNK_ON_HOST, _CHUNK_ON_DEVICE = 2**17, 2**25  # to stay in the cache, and to bound the temporaries
_WIDER = (torch.float32, torch.float64)

_by_module = WeakIdKeyDictionary()
_watching: "WeakSet[Masters]" = WeakSet()


def check_precision(precision: str) -> None:
    if precision != "bf16-true":
        raise ConfigError(
            f"master_weights=True needs precision='bf16-true', not {precision!r}: 'bf16-mixed' and '32-true' have "
            "float32 weights already, and '16-true' would need its loss scaled. Change the precision, or remove it."
        )


def masters_of(module: nn.Module) -> "Masters":
    """They last as long as the module, for a save after training and for the next run."""
    if module not in _by_module:
        _by_module[module] = Masters()
    return _by_module[module]


def needs_master(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16


class Masters:
    """A master is whole, and in host memory, until its first update. A sharded update cuts it along its bucket."""

    def __init__(self) -> None:
        self.held: dict[Tensor, Tensor] = {}
        """What this rank has of each master. A piece has the form of a piece of optimizer state."""
        self.cuts: dict[Tensor, tuple[Bucket, int]] = {}
        """The places of those that are spread over the ranks."""
        self._shards: dict[Bucket, tuple[Tensor, list[Tensor | None]]] = {}
        self._unused: set[Tensor] = set()
        """Those whose masters have had no update."""
        self._loaded: dict[Tensor, Tensor] = {}
        """Whole values from ``load_state_dict``. They wait beside the masters, since they may be swapped out again."""
        self._overwritten: set[Tensor] = set()
        """Those whose last load, since their last update, had only bf16 values."""
        self._names: dict[Tensor, str] = {}

    # Where values come from

    def watch(self, module: nn.Module) -> None:
        """From now on, note the values that ``load_state_dict`` rounds for the module's parameters."""
        self._names |= {param: name for name, param in module.named_parameters()}
        _watching.add(self)
        _watch_loads()

    def seed(self, module: nn.Module) -> None:
        """Keep the values of a module that is about to be cast."""
        self.watch(module)
        for param in module.parameters():
            if param.dtype in _WIDER and not nn.parameter.is_lazy(param) and is_plain(param) and not param.is_meta:
                self._replace(param, param.data.to("cpu", torch.float32))

    def take_over(self, other: "Masters") -> None:
        """Leave ``other`` empty."""
        for param in other.held.keys() | other.cuts.keys():
            self._forget(param)
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine.update(theirs)
            theirs.clear()

    def note_load(self, param: Tensor, value: Any) -> None:
        if param not in self._names or not needs_master(param):
            return
        self._loaded.pop(param, None)
        self._overwritten.add(param)
        if not isinstance(value, Tensor) or value.dtype not in _WIDER or value.shape != param.shape or value.is_meta:
            return
        self._overwritten.discard(param)
        value = value.detach().to("cpu", torch.float32, copy=True)
        if param in self.held or param in self.cuts or _has_low_bits(value):
            self._loaded[param] = value

    def keep_loaded(self) -> None:
        """What was loaded last is no swap, but where the run starts from."""
        for param in list(self._overwritten):
            self._forget(param)
        for param, value in list(self._loaded.items()):
            self._replace(param, value)

    @torch.no_grad()
    def write(self, param: Tensor, start: int, values: Tensor) -> None:
        """Take this rank's part of ``values``, in memory order from element ``start``. The caller sets the weight."""
        self._loaded.pop(param, None)
        self._overwritten.discard(param)
        if param in self._unused:  # it may have another layout, or be the user's tensor
            self.held[param] = torch.empty_like(param, dtype=torch.float32, device="cpu").copy_(self.held[param])
        if param in self.held and self._fits(param):
            flat, first = self._flat(param)
            low, high = max(start, first), min(start + len(values), first + len(flat))
            if low < high:
                flat[low - first : high - first] = values[low - start : high - start]

    def _replace(self, param: Tensor, whole: Tensor) -> None:
        self._forget(param)
        self.held[param] = whole
        self._unused.add(param)

    def _forget(self, param: Tensor) -> None:
        if param in self.cuts:
            self._shards.pop(self.cuts.pop(param)[0], None)
        self.held.pop(param, None)
        self._loaded.pop(param, None)
        self._overwritten.discard(param)
        self._unused.discard(param)

    # Start and end of a run

    def share(self, module: nn.Module) -> None:
        """Give all ranks the first one's whole masters, as they get its weights. Collective."""
        world, params = groups.world, set(module.parameters())
        self._names = {}
        self.watch(module)
        self.keep_loaded()
        for param in self.held.keys() | self.cuts.keys():
            if param not in params or not needs_master(param) or not self._fits(param):
                self._forget(param)
        shared = list(replicas.shared_parameters(module))
        has_whole = world.control.broadcast("first masters", [p in self.held and p not in self.cuts for p in shared])
        world.control.all_max("first masters")
        lacks_piece = world.control.any_of("first masters", [param not in self.cuts for param in shared])
        wholes = []
        for param, is_whole, is_lost in zip(shared, has_whole, lacks_piece, strict=True):
            if is_whole and (param not in self.held or param in self.cuts):
                self._replace(param, param.detach().to("cpu", torch.float32))
            elif not is_whole and is_lost:  # as when some other rank alone has loaded weights
                self._forget(param)
            wholes += [self.held[param]] if is_whole else []
        replicas.broadcast(wholes, world.comm, "first masters")

    def _fits(self, param: Tensor) -> bool:
        if param not in self.cuts:
            return self.held[param].shape == param.shape
        bucket, i = self.cuts[param]
        return bucket.shapes[i] == param.shape and bucket.layout.shards == groups.world.size

    def drop_frozen(self, resumes: bool) -> None:
        """A frozen parameter needs no master, but in a checkpoint it may have the low bits of earlier updates."""
        for param in [param for param in self._unused if not param.requires_grad]:
            if not (resumes and _has_low_bits(self.held[param])):
                self._forget(param)

    def move_to_host(self) -> None:
        self._shards.clear()
        self.held = {param: master.cpu() for param, master in self.held.items()}

    # Before an update

    def whole(self, params: list[Tensor]) -> list[Tensor]:
        """Their masters, up to date and beside them. Collective if some are cut."""
        self.take_loaded(params)
        self._join([param for param in params if param in self.cuts])
        for param in params:
            master = self.held.get(param)
            if master is None or not self._fits(param):
                master = self.held[param] = param.detach().float()
            elif param in self._unused or master.device != param.device or master.stride() != param.stride():
                master = self.held[param] = torch.empty_like(param, dtype=torch.float32).copy_(master)
            _follow(master, param.detach())
        self._unused.difference_update(params)
        return [self.held[param] for param in params]

    def shard(self, bucket: Bucket, weights: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        """The masters of ``weights``, this rank's shard of the bucket, up to date; and the same by parameter."""
        if bucket not in self._shards:
            self._cut(bucket, weights.float())
        _follow(self._shards[bucket][0], weights)
        return self._shards[bucket]

    def _cut(self, bucket: Bucket, shard: Tensor) -> None:
        self._join([param for param in bucket.params if param in self.cuts and self.cuts[param][0] is not bucket])
        pieces = bucket.owned_views(shard)
        for i, (param, piece) in enumerate(zip(bucket.params, pieces, strict=True)):
            old = self.held.pop(param, None)
            if piece is not None:
                if old is not None and (param in self.cuts or old.shape == bucket.shapes[i]):
                    piece.copy_(old if param in self.cuts else bucket.owned_part(i, old))
                self.held[param] = piece
            self.cuts[param] = bucket, i
        self._unused.difference_update(bucket.params)
        self._shards[bucket] = shard, pieces

    def _join(self, params: list[Tensor]) -> None:
        for param, whole in self._gather(params, fresh_tensor).items():
            self._replace(param, whole)

    def _gather(self, params: list[Tensor], empty: state_gather.Empty | None) -> dict[Tensor, Tensor]:
        if not params:
            return {}
        own = {key: {"master": self.held[param]} for key, param in enumerate(params) if param in self.held}
        places = {key: self.cuts[param] for key, param in enumerate(params)}
        entries, _ = state_gather.gather(own, places, groups.world.control, empty)
        return {params[key]: entry["master"] for key, entry in entries.items()}

    def take_loaded(self, params: Iterable[Tensor]) -> None:
        """Let loaded values replace the masters, while the parameters are whole."""
        if self._overwritten:
            self._overwritten.difference_update(params := list(params))
        for param in [param for param in params if param in self._loaded] if self._loaded else ():
            loaded = self._loaded.pop(param)
            if param not in self.held and param not in self.cuts:
                self._replace(param, param.detach().to("cpu", torch.float32))
            if param in self.held and self._fits(param):
                master = self.held[param]
                loaded, weight = loaded.to(master.device), param.detach().to(master.device)
                is_intact = _rounds_to(loaded, weight).all()
                if param in self.cuts:
                    bucket, i = self.cuts[param]
                    loaded, weight = bucket.owned_part(i, loaded), bucket.owned_part(i, weight)
                self.held[param] = _merge(master, loaded, weight, is_intact, in_place=param not in self._unused)

    # Reading, which changes nothing: the weights may be swapped out just now.

    def owned(self, param: Tensor) -> range | None:
        """The elements, in memory order, whose masters this rank holds. None if the master is not cut."""
        return self.cuts[param][0].owned[self.cuts[param][1]] if param in self.cuts else None

    @torch.no_grad()
    def read(self, param: Tensor, elements: range) -> Tensor:
        """A flat copy of the master's ``elements``, which must be among those ``owned``."""
        has_master = param in self.held and self._fits(param)
        flat, first = self._flat(param) if has_master else (_in_memory_order(param.detach(), param), 0)
        values = flat[elements.start - first : elements.stop - first].to(param.device, torch.float32, copy=True)
        if weight_guard.is_waiting(param):  # so nobody has touched it since the update
            return values
        weight = _in_memory_order(param.detach(), param)[elements.start : elements.stop]
        if param in self._loaded:
            loaded = self._loaded[param].to(param.device)
            is_intact = _rounds_to(loaded, param).all()
            _merge(values, _in_memory_order(loaded, param)[elements.start : elements.stop], weight, is_intact)
        return _follow(values, weight)

    def _flat(self, param: Tensor) -> tuple[Tensor, int]:
        """What this rank holds, in memory order, and the element at which that starts."""
        if param not in self.cuts:
            return _in_memory_order(self.held[param], param), 0
        bucket, i = self.cuts[param]
        return bucket.in_memory_order(i, self.held[param]), bucket.owned[i].start

    def gather(self) -> dict[Tensor, Tensor]:
        """The cut masters, whole and in host memory on the first rank. Collective."""
        params = [param for param in self.cuts if self._fits(param)]
        return self._gather(params, fresh_tensor if groups.world.rank == 0 else None)

    def keys_of_weights(self, checkpoint: Mapping[str, Any]) -> list[str]:
        """The entries that are state dicts with the module's own bf16 tensors."""
        return [key for key, value in checkpoint.items() if isinstance(value, dict) and self._has_weights_in(value)]

    def _has_weights_in(self, state: Mapping[str, Any]) -> bool:
        places = set(map(_place, state.values())) - {None}
        return bool(places) and not places.isdisjoint(map(_place, self._names))

    def put_in(self, checkpoint: dict[str, Any]) -> None:
        """``widen`` the state dicts that user code has taken itself, on the first rank. Collective."""
        gathered = self.gather()
        if get_global_rank() != 0:
            return
        for key in self.keys_of_weights(checkpoint):
            checkpoint[key] = copy.copy(checkpoint[key])
            self.widen(checkpoint[key], gathered)
        if self._has_weights_in(checkpoint):
            self.widen(checkpoint, gathered)

    @torch.no_grad()
    def widen(self, state: MutableMapping[str, Any], gathered: Mapping[Tensor, Tensor]) -> None:
        """Replace the bf16 tensors of a state dict with float32 ones in host memory. Those ``gathered`` are used up."""
        by_name = {name: param for param, name in self._names.items()}  # for a hook that has made copies
        by_place = {_place(param): param for param in self._names}
        places, done = {name: _place(value) for name, value in state.items()}, {}
        for name, place in places.items():
            if place is not None and place not in done:
                done[place] = self._widened(state[name].cpu(), by_place.get(place, by_name.get(name)), gathered)
        state.update({name: done[place] for name, place in places.items() if place is not None})

    def _widened(self, weight: Tensor, param: Tensor | None, gathered: Mapping[Tensor, Tensor]) -> Tensor:
        if param is None or param.shape != weight.shape:
            return weight.float()
        master = gathered.get(param)
        if master is None and param in self.held and param not in self.cuts and self._fits(param):
            master = self.held[param].to("cpu", copy=True)
        master = weight.float() if master is None else master
        if (loaded := self._loaded.get(param)) is not None:
            _merge(master, loaded, weight, _rounds_to(loaded, weight).all())
        return _follow(master, weight)


def _rounds_to(master: Tensor, weight: Tensor) -> Tensor:
    return master.to(weight.dtype) == weight


def _has_low_bits(master: Tensor) -> bool:
    return not torch.equal(master.bfloat16().float(), master)


def _follow(master: Tensor, weight: Tensor) -> Tensor:
    """Give ``master`` the value of ``weight`` wherever it does not round to that."""
    chunk, pairs = _CHUNK_ON_HOST if master.is_cpu else _CHUNK_ON_DEVICE, [(master, weight)]
    if master.numel() > chunk:
        rows = max(len(master) * chunk // master.numel(), 1)
        pairs = list(zip(master.split(rows), weight.split(rows), strict=True))
    for part, rounded in pairs:
        torch.where(_rounds_to(part, rounded), part, rounded, out=part)
    return master


def _merge(master: Tensor, loaded: Tensor, weight: Tensor, is_intact: Tensor, in_place: bool = True) -> Tensor:
    """If the whole weight is no longer as it was loaded, it may have been swapped back, so the master comes first."""
    return torch.where(_rounds_to(master, weight) & ~is_intact, master, loaded, out=master if in_place else None)


def _in_memory_order(value: Tensor, like: Tensor) -> Tensor:
    return value.permute(sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])).reshape(-1)


def _place(value: Any) -> tuple | None:
    is_weight = isinstance(value, Tensor) and needs_master(value) and is_plain(value)
    return (value.device, value.data_ptr(), value.shape, value.stride()) if is_weight else None


@cache
def _watch_loads() -> None:
    """Hooks on the modules would go into their copies and pickles, and miss layers that are added later."""
    load = nn.Module._load_from_state_dict

    @wraps(load)
    def load_and_note(module: nn.Module, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        load(module, state_dict, prefix, *args, **kwargs)
        for masters in list(_watching):
            for name, param in module._parameters.items():
                if param is not None and prefix + name in state_dict:
                    masters.note_load(param, state_dict[prefix + name])

    nn.Module._load_from_state_dict = load_and_note  # type: ignore[method-assign,assignment]
