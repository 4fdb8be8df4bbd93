"""The objects whose attributes can end up in a checkpoint, and so must go back with a failed step."""

import inspect
from collections import deque
from collections.abc import Iterator
from numbers import Number
from types import CodeType
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from lightning_coll.engines.parallel.replicas import parameters_of
from lightning_coll.engines.parallel.sharded_state import own_shares
from lightning_coll.engines.resume.attributes import can_open
from lightning_coll.engines.resume.rollback import Notes, Rollback, has_words, with_unsaved_buffers
from lightning_coll.engines.resume.stand_ins import Leaves, flatten
from lightning_coll.process.packages import package_of
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.resume.user_hooks import lightning_attributes
from lightning_coll.strategy.resume.user_state import is_closed
from lightning_coll.strategy.user_code import callbacks_of

_SAVING = "state_dict", "on_save_checkpoint"
_MOST_KEYS = 1024


class Holders:
    """A callback with ``holds_shards`` looks after its own state, and after the weights while it ``is_swapped``."""

    def __init__(self, context: RunContext, ours: list[dict[str, Any]]) -> None:
        """``ours`` are the attributes of engines that note things during a step."""
        self._context, self._trainer, self._ours = context, context.trainer, ours
        self._notes = Notes(_is_closed, lightning_attributes(), context.module)
        self.look_again()

    def look_again(self) -> None:
        trainer, module = self._trainer, self._context.module
        callbacks = [one for one in callbacks_of(trainer, Callback) if not isinstance(one, Checkpoint)]
        self._sharded = [one for one in callbacks if hasattr(one, "holds_shards")]
        roots = [one for one in callbacks if _overrides(one, Callback, *_SAVING) and one not in self._sharded]
        data = trainer.datamodule  # type: ignore[attr-defined]
        self._roots: list[Any] = [
            *roots,
            *[data] * (data is not None and _overrides(data, LightningDataModule, *_SAVING)),
        ]
        saves_more = _overrides(module, LightningModule, *_SAVING)
        for layer in module.modules():
            if isinstance(layer, Metric):
                is_root = any(layer._persistent.values())
            else:
                is_own = not type(layer).__module__.startswith("torch.")
                is_root = (saves_more and is_own) or _overrides(layer, nn.Module, "get_extra_state")
            self._roots += with_unsaved_buffers(layer) if is_root else []
        self._tables: list[dict] = [names.callback_metrics(trainer), *self._ours]
        for config in trainer.lr_scheduler_configs:
            self._add_settings(vars(config.scheduler), type(config.scheduler).__module__.startswith("torch."))
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                self._add_settings(group, is_torchs=True)
        self._with_state = {id(module), *map(id, roots), *map(id, self._sharded)}
        self.parameters: list[Tensor] = list(module.parameters())
        self.buffers: list[Tensor] = list(module.buffers())
        self._notes.forget()

    def _add_settings(self, settings: dict[str, Any], is_torchs: bool) -> None:
        """torch replaces numbers and lists, so that one flat copy will do."""
        is_flat = is_torchs and "_schedulers" not in settings and Tensor not in map(type, settings.values())
        (self._tables if is_flat else self._roots).append(settings)

    def rollback(self, thorough: bool) -> Rollback:
        return Rollback(self._roots, self._notes, thorough, self._tables)

    def saved_values(self) -> Leaves:
        """What a checkpoint takes from rank 0. Only callbacks are asked: the others' hooks may call collectives."""
        states = {one.state_key: one.state_dict() for one in self._roots if isinstance(one, Callback)}
        owners = {f"module.{name}".rstrip("."): layer for name, layer in self._context.module.named_modules()}
        owners["datamodule"] = self._trainer.datamodule  # type: ignore[attr-defined]
        roots = set(map(id, self._roots))
        for name, owner in owners.items():
            if id(owner) in roots:
                read = _names_in(type(owner), [*_SAVING, "get_extra_state"]) - self._notes.hidden
                states[name] = {key: _plain(value) for key, value in list(vars(owner).items()) if key in read}
        return dict(flatten(states))

    def has_state(self, owner: object) -> bool:
        return id(owner) in self._with_state

    def has_uncopied(self, owner: Any) -> bool:
        """Whether it keeps tensors of which no copy is made, beside the weights that are trained."""
        if owner is self._context.module:
            trained = {id(param) for optimizer in self._trainer.optimizers for param in parameters_of(optimizer)}
            return any(id(param) not in trained for param in self.parameters)
        return owner not in self._sharded and bool(Rollback([owner], self._notes).uncopied)

    @property
    def is_swapped(self) -> bool:
        return any(getattr(callback, "is_swapped", False) for callback in self._sharded)

    def optimizer_state(self) -> Iterator[Tensor]:
        """This rank's share of it."""
        with own_shares(self._trainer.optimizers):
            entries = [entry for one in self._trainer.optimizers for entry in getattr(one, "state", {}).values()]
        for entry in entries:
            yield from (
                item for item in (entry.values() if isinstance(entry, dict) else ()) if isinstance(item, Tensor)
            )

    def traits(self) -> object:
        """What hooks may change, and nothing can put back."""
        trainer = self._trainer
        counters = [value for one in self._sharded for value in vars(one).values() if isinstance(value, int)]
        groups = [(id(optimizer), len(optimizer.param_groups)) for optimizer in trainer.optimizers]
        schedulers = [id(config.scheduler) for config in trainer.lr_scheduler_configs]
        return counters, groups, schedulers, list(map(id, self._context.module.parameters()))


def _is_closed(value: Any) -> bool:
    return isinstance(value, Dataset | DataLoader) or (is_closed(value) and not isinstance(value, Metric | LRScheduler))


def _names_in(kind: type, methods: list[str]) -> set[str]:
    """The attributes that these methods mention, or the methods and properties that they mention do."""
    own = [vars(base) for base in kind.__mro__ if package_of(base) not in ("torch", "lightning", "builtins")]
    found, codes = set(methods), list[CodeType]()
    while methods or codes:
        if methods:
            name = methods.pop()
            members = [getattr(members[name], "fget", members[name]) for members in own if name in members]
            functions = map(inspect.unwrap, filter(inspect.isfunction, members))
            codes += [function.__code__ for function in functions if inspect.isfunction(function)]
        else:
            code = codes.pop()
            codes += filter(inspect.iscode, code.co_consts)
            methods += set(code.co_names) - found
            found.update(code.co_names)
    return found


def _plain(value: Any, depth: int = 3) -> Any:
    """Enough of it to see that it has changed."""
    if isinstance(value, Number | str) or (type(value) is Tensor and has_words(value)):
        return value
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else value
    if not depth or isinstance(value, nn.Module) or _is_closed(value):
        return None
    if isinstance(value, dict) and len(value) <= _MOST_KEYS:
        return {str(key): _plain(item, depth - 1) for key, item in list(value.items())}
    if isinstance(value, dict | list | tuple | set | deque):
        return len(value)
    return _plain(vars(value), depth) if can_open(value) else None


def _overrides(owner: object, base: type, *methods: str) -> bool:
    return any(getattr(type(owner), name, None) is not getattr(base, name, None) for name in methods)
