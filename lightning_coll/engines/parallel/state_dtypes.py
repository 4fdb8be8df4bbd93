"""Loads optimizer state as it was saved. torch casts it to each parameter's dtype, NAdam's float32 product too."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

_PER_PARAMETER = ("state", "param_groups")


def wrapped_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that ``optimizer`` holds, as Lookahead or a chain of optimizers does, and those that they hold."""
    found = [optimizer]
    for holder in found:
        for name, value in vars(holder).items():
            if name in _PER_PARAMETER:
                continue
            found += [leaf for leaf in tree_leaves(value) if isinstance(leaf, Optimizer) and leaf not in found]
    return found[1:]


def by_key(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[int, Tensor]:
    """The parameter that each key of ``state_dict["state"]`` stands for."""
    groups = zip(state_dict["param_groups"], optimizer.param_groups, strict=False)
    return {key: param for saved, live in groups for key, param in zip(saved["params"], live["params"], strict=False)}


@contextmanager
def keeping_dtypes(optimizer: Optimizer) -> Iterator[None]:
    """In this block, ``load_state_dict`` of ``optimizer``, or of one that it wraps, casts nothing."""
    given: dict[Optimizer, Mapping[str, Any]] = {}

    def undo_casts(loaded: Optimizer) -> None:
        saved = given.pop(loaded)
        for key, param in by_key(loaded, saved).items():
            if key in saved["state"] and param in loaded.state and not _is_uncast(saved["state"][key], param):
                loaded.state[param] = _uncast(loaded.state[param], saved["state"][key])

    with ExitStack() as hooks:
        for each in (optimizer, *wrapped_optimizers(optimizer)):
            if "_optimizer_load_state_dict_pre_hooks" in vars(each):  # a wrapper may skip Optimizer.__init__
                hooks.enter_context(each.register_load_state_dict_pre_hook(given.__setitem__))
                hooks.enter_context(each.register_load_state_dict_post_hook(undo_casts, prepend=True))
        yield


def _is_uncast(entry: Any, param: Tensor) -> bool:
    """The common case, which needs no closer look."""
    return type(entry) is dict and all(type(value) is Tensor and value.dtype == param.dtype for value in entry.values())


def _uncast(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):  # torch has its reasons for what it does to a step
        return loaded | {k: _uncast(loaded[k], v) for k, v in saved.items() if k in loaded and k != "step"}
    if type(loaded) in (list, tuple) and isinstance(saved, list | tuple) and len(loaded) == len(saved):
        return type(loaded)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded
