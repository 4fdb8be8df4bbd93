"""Finds the user code that may look at gradients."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import Precision

from lightning_coll.engines.gradients.sharded_update import has_foreign_hooks

_HOOKS = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "clip_gradients",
    "optimizer_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
)
_PLUGIN_METHODS = ("post_backward", "optimizer_step", "clip_gradients", "clip_grad_by_norm", "clip_grad_by_value")


def overriders(trainer: Trainer, *hooks: str) -> list[str]:
    """Which of ``hooks`` the module and the callbacks define, as ``Class.hook``, unless they disclaim gradients."""
    owners = [(trainer.lightning_module, LightningModule), *((callback, Callback) for callback in trainer.callbacks)]  # type: ignore[attr-defined]
    return [
        f"{type(owner).__name__}.{hook}"
        for owner, base in owners
        for hook in hooks
        if hasattr(base, hook)
        and getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)
        and getattr(owner, "reads_gradients", True)
    ]


def gradient_readers(trainer: Trainer) -> list[str]:
    """Everything in this run that needs whole gradients."""
    readers = overriders(trainer, *_HOOKS)
    if not trainer.lightning_module.automatic_optimization:
        readers.append("manual optimization")
    if any(has_foreign_hooks(optimizer) for optimizer in trainer.optimizers):
        readers.append("a step hook on the optimizer")
    plugin: type[Precision] = type(trainer.precision_plugin)
    methods = [name for name in _PLUGIN_METHODS if not getattr(plugin, name).__module__.startswith("lightning.")]
    return readers + [f"{plugin.__name__}.{name}" for name in methods]
