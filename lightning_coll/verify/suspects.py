"""What in the user's objects and code may explain a difference."""

import dis
import inspect
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from traceback import walk_stack
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_coll.engines.data.generators import is_private_generator, plain_state
from lightning_coll.engines.parallel.digest import tensor_digest, tree_digest
from lightning_coll.engines.resume.attributes import Slots, find
from lightning_coll.process.packages import package_of, source_name

RANK = {"global_rank", "local_rank", "node_rank", "is_global_zero", "get_rank", "get_global_rank", "get_local_rank"}
WORLD_SIZE = {"world_size", "get_world_size", "num_devices", "num_nodes", "device_count"}
COLLECTIVES = {"all_gather", "all_gather_into_tensor", "all_reduce", "reduce", "reduce_scatter", "broadcast"}
GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")
_BESIDE_TRAINING = re.compile(r"valid|val_|test|predict|dataloader|configure_optimizers|fit_end|train_end|checkpoint")
_LIBRARIES = ("torch", "lightning", "lightning_coll", "torchmetrics", "builtins", "abc", "typing")
_TRANSFER = re.compile(r"^(?!__).*(gather|reduce|scatter|broadcast|to_?all|send)")
_TRANSPORTS, _STRATEGIES = ("torch.distributed", "lightning_coll.comm"), ("lightning_coll.", "torch.nn.parallel")
_FOR_USERS = "lightning_coll.collectives", "lightning_coll.engines.metrics.tensors"
_LARGE = 2**16
_OF_OPTIMIZERS = {"state", "param_groups", "defaults", "step", "zero_grad", "state_dict", "load_state_dict"}


class Attributes:
    """The state that no ``state_dict`` is sure to hold, by names such as ``Model.encoder.calls``."""

    def __init__(self, trainer: Any, module: Any, pl: Any) -> None:
        self._trainer, self._module = trainer, module
        self._hidden = frozenset(vars(pl.LightningModule())) | frozenset(vars(pl.LightningDataModule()))
        self._hidden -= {"_hparams"}

    def _slots(self) -> Slots:
        owners = [*user_owners(self._trainer, self._module), self._trainer.datamodule]
        roots: dict[str, Any] = {type(owner).__name__: owner for owner in owners if owner is not None}
        for optimizer in self._trainer.optimizers:
            own = {k: v for k, v in vars(optimizer).items() if k not in _OF_OPTIMIZERS}
            roots[type(optimizer).__name__] = own if package_of(type(optimizer)) not in _LIBRARIES else {}
        for layer in {type(layer) for layer in self._module.modules()}:
            for kind in _own_classes(layer):
                roots[f"class {kind.__name__}"] = {k: v for k, v in vars(kind).items() if _is_data(v) and k[:2] != "__"}
                roots.setdefault("global", {}).update(_variables(_functions(kind)))
        return find(roots, _is_closed, self._hidden)

    def values(self) -> dict[str, str]:
        # A copy of the model in a callback or a list has weights too, which are not in the module's state_dict.
        layers = set(map(id, self._module.modules()))
        slots = self._slots().items()
        found = {
            path: _summary(slot.value) for path, slot in slots if not (slot.is_weight and id(slot.owner) in layers)
        }
        named = {path.replace("global/", "the variable ").replace("/", "."): text for path, text in found.items()}
        # Lightning makes an empty `_hparams` at the first look. Its items have names of their own.
        return {name: text for name, text in named.items() if text is not None and not name.endswith("._hparams")}

    def generators(self) -> dict[str, Any]:
        return {path: slot.value for path, slot in self._slots().items() if is_private_generator(slot.value)}


def _is_closed(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return False
    if isinstance(value, nn.Module):
        return package_of(type(value)) == "torchmetrics"
    return package_of(type(value)) in _LIBRARIES or isinstance(value, Dataset | DataLoader | Enum)


def _is_data(value: Any) -> bool:
    kinds = int, float, str, list, dict, set, deque, Tensor, np.ndarray, np.generic, random.Random, torch.Generator
    return isinstance(value, kinds) or is_private_generator(value) or type(value).__module__ == "itertools"


def _summary(value: Any) -> str | None:
    if isinstance(value, int | float | np.generic | str | None) or type(value).__name__ == "count":
        return repr(value)[:60]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= _LARGE:
        return f"array {tree_digest(value.tobytes())[:6]}"
    if type(value) in (Tensor, nn.Parameter) and not value.is_meta:
        if value.numel() == 1:
            return repr(value.item())
        part = value if value.is_sparse else value.detach().flatten()[:_LARGE]
        return f"{shape_text(value)} {tensor_digest(part).hex()[:6]}"
    if is_private_generator(value):
        return f"generator {tree_digest(plain_state(value))[:6]}"
    return f"{len(value)} items" if isinstance(value, list | dict | set | deque) else None


def shape_text(tensor: Tensor) -> str:
    return "nested tensor" if tensor.is_nested else f"tensor{list(tensor.shape)}"


def user_owners(trainer: Any, module: Any) -> list[Any]:
    return [module, *(callback for callback in trainer.callbacks if package_of(type(callback)) not in _LIBRARIES)]


def words_by_method(owners: Iterable[Any]) -> dict[str, set[str]]:
    """For each method that the user has written, as ``Class.method``, the names that its code reads."""
    kinds = {kind: None for owner in owners for kind in _own_classes(type(owner))}
    return {
        f"{kind.__name__}.{function.__name__}": set(_words(function.__code__))
        for kind in kinds
        for function in _functions(kind)
    }


def readers(words: dict[str, set[str]], wanted: set[str]) -> list[str]:
    """The methods that read one of these names, and may have a part in a training step."""
    return [
        name for name, used in words.items() if used & wanted and not _BESIDE_TRAINING.search(name.partition(".")[2])
    ]


def _own_classes(kind: type) -> list[type]:
    def is_own(each: type) -> bool:
        return package_of(each) not in _LIBRARIES or ".examples." in each.__module__

    return list(filter(is_own, kind.__mro__))


def _functions(kind: type) -> list[FunctionType]:
    return [inner for value in vars(kind).values() if isinstance(value, FunctionType) for inner in _unwrapped(value)]


def _unwrapped(function: FunctionType) -> list[FunctionType]:
    return [inner] if isinstance(inner := inspect.unwrap(function), FunctionType) else []


def _words(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if isinstance(value := instruction.argval, CodeType):
            yield from _words(value)
        elif "LOAD" in instruction.opname or "STORE_GLOBAL" in instruction.opname:
            yield from (word for word in (value if isinstance(value, tuple) else [value]) if isinstance(word, str))


def _variables(functions: list[FunctionType]) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that they use."""
    found: dict[str, Any] = {}
    for function in functions:
        if (
            function.__module__.partition(".")[0] in sys.stdlib_module_names
            or "-packages" in function.__code__.co_filename
        ):
            continue
        found |= {
            name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__
        }
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                found[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
    return {name: value for name, value in found.items() if _is_data(value)}


@contextmanager
def noticing_collectives(notice: Callable[[], None]) -> Iterator[None]:
    """Those that user code or a layer calls, as against the strategy's own traffic in a manual step."""

    def noticed(collective: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            homes = (source_name(frame.f_globals.get("__name__", "")) for frame, _ in walk_stack(sys._getframe(1)))
            home = next((name for name in homes if not name.startswith(_TRANSPORTS)), _STRATEGIES[0])
            if home.startswith(_FOR_USERS) or not home.startswith(_STRATEGIES):
                notice()
            return collective(*args, **kwargs)

        return call

    originals = {name: value for name, value in vars(dist.ProcessGroup).items() if _TRANSFER.search(name)}
    for name in originals:
        setattr(dist.ProcessGroup, name, noticed(getattr(dist.ProcessGroup, name)))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(dist.ProcessGroup, name, original)
