"""Tells the user's hooks from Lightning's and ours."""

from typing import TypeVar

from lightning.pytorch import Callback, Trainer

from lightning_coll.process.packages import package_of

T = TypeVar("T")


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def has_user_hook(trainer: Trainer, name: str) -> bool:
    """Whether the module or a callback has one of this ``name``."""
    owners = [trainer.lightning_module, *callbacks_of(trainer, Callback)]
    hooks = [hook for owner in owners for hook in (getattr(owner, name, None), getattr(type(owner), name, None))]
    return any(hook is not None and is_user_code(hook) for hook in hooks)


def is_user_code(function: object) -> bool:
    return package_of(function) not in ("torch", "lightning", "lightning_coll")
