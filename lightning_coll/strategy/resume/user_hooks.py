"""Knows in which of the user's hooks the fit loop is, and calls or leaves out single ones.

Lightning calls the callbacks and the module in turn. A checkpoint that one of them saves lacks the work of the rest.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import product, takewhile
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, Checkpoint, EarlyStopping, LearningRateFinder, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_coll.errors import CollError
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.patches import Patches
from lightning_coll.strategy.user_code import callbacks_of, is_user_code

log = get_logger(__name__)

EPOCH_START, BATCH_END = "on_train_epoch_start", "on_train_batch_end"
VALIDATION_END, EPOCH_END = "on_validation_end", "on_train_epoch_end"
MODULE = "module"
_FAILURES = (CollError, torch.distributed.DistError)
"""Of the run itself, and never forgiven."""


def hook_owners(trainer: Trainer) -> dict[str, Any]:
    """The callbacks that take part in training, and the module, in Lightning's order and by names that last."""
    owners: dict[str, Any] = {}
    for callback in callbacks_of(trainer, Callback):
        is_ours = type(callback).__module__.startswith("lightning_coll.") and not hasattr(callback, "holds_shards")
        if not is_ours and not isinstance(callback, Checkpoint | ProgressBar):
            name = type(callback).__name__
            owners[f"{name}#{sum(key.startswith(name + '#') for key in owners)}"] = callback
    return owners | {MODULE: trainer.lightning_module}


@cache
def lightning_attributes() -> frozenset[str]:
    return frozenset(vars(LightningModule())) - {names.hyperparameters.name}


class UserHooks:
    def __init__(self, events: LoopEvents) -> None:
        trainer, patches = events.trainer, events.patches
        self._trainer = trainer
        self._reported: set[str] = set()
        self._open: list[tuple[str, str | None]] = []
        self.outputs: Any = None
        """The step's, while a callback's ``on_train_batch_end`` runs."""
        self.owners = hook_owners(trainer)
        self.order = {event: self._in_order(event) for event in (EPOCH_START, BATCH_END, VALIDATION_END, EPOCH_END)}
        """For each event, who has a hook."""
        for event, hooked in self.order.items():
            for name in hooked:
                if name == MODULE:
                    enter = partial(self._open.append, (event, name))
                    events.around_module_hooks(Order.RESUME, f".{event}", before=enter, after=self._leave)
                else:
                    patches.wrap(self.owners[name], event, partial(self._within, event, name))
        for saver in trainer.checkpoint_callbacks:  # only here does a hook come after theirs
            patches.wrap(saver, VALIDATION_END, partial(self._within, VALIDATION_END, None))
        if is_overridden(BATCH_END, trainer.lightning_module):
            _save_after_the_module(events)

    def _in_order(self, event: str) -> list[str]:
        hooked = [name for name, owner in self.owners.items() if _overrides(owner, event)]
        return sorted(hooked, key=lambda name: event == EPOCH_END and isinstance(self.owners[name], EarlyStopping))

    def _within(self, event: str, name: str | None, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._open.append((event, name))
        self.outputs = args[2] if event == BATCH_END and len(args) > 2 else self.outputs
        result = hook(*args, **kwargs)
        self._leave()  # not after an exception: a save in its handler must know of this hook
        return result

    def _leave(self) -> None:
        self._open.pop()
        self.outputs = self.outputs if self._open else None

    @property
    def in_user_hook(self) -> bool:
        return any(name is not None for _, name in self._open)

    def owed(self) -> tuple[str | None, list[str]]:
        """The event under way, and who is still to be called in it. A hook that has raised is."""
        if not self._open or self._trainer.sanity_checking:
            return None, []
        event, name = self._open[0]
        hooked = self.order[event]
        if name is None:
            return event, [MODULE] if MODULE in hooked else []
        return event, hooked[hooked.index(name) + (not self._trainer.interrupted) :]

    def call(self, event: str, owed: Collection[str], *args: Any) -> None:
        """Call these hooks out of turn. They may fail for want of what only the earlier process had."""
        trainer, module = self._trainer, self._trainer.lightning_module
        before = names.current_hook(module)
        for name in self.order[event]:
            owner = self.owners[name]
            if name in owed and not isinstance(owner, LearningRateFinder | BatchSizeFinder):  # they run whole fits
                names.current_hook.set(module, event)
                self._open.append((event, name))
                leading = () if name == MODULE else (trainer, module)
                self._attempt(_FAILURES, owner, event, getattr(owner, event), *leading, *args)
                self._open.pop()
        names.current_hook.set(module, before)

    def only(self, event: str, owed: Collection[str], instead: Callable[[], None]) -> AbstractContextManager[None]:
        """Within the block, Lightning calls ``instead`` for the hooks of ``event`` that come before these."""
        earlier = takewhile(lambda name: name not in owed, self.order[event])
        return _wrapped([(self.owners[name], event) for name in earlier], lambda *_: instead())

    def forgiving(self, event: str) -> AbstractContextManager[None]:
        """Within the block, the user's hooks of ``event`` may fail as those of `call` may."""
        return _wrapped(self._of_user(event), partial(self._attempt, (*_FAILURES, OSError)))

    def left_out(self, *events: str) -> AbstractContextManager[None]:
        """Within the block, only Lightning's own callbacks get ``events``."""
        return _wrapped(self._of_user(*events), _nothing)

    def _of_user(self, *events: str) -> list[tuple[Any, str]]:
        return [hook for hook in product(self.owners.values(), events) if is_user_code(getattr(*hook))]

    def _attempt(self, fatal: tuple, owner: Any, event: str, hook: Callable[..., None], *args: Any) -> None:
        depth = len(self._open)
        try:
            hook(*args)
        except fatal:
            raise
        except Exception as error:
            del self._open[depth:]
            if (label := f"{type(owner).__name__}.{event}") not in self._reported:
                self._reported.add(label)
                log.warning(
                    "On rank %d, %s was called to make the resume exact, and raised %r. The run goes on without the "
                    "rest of that call. If the hook needs something from before the save, put that in the checkpoint.",
                    self._trainer.global_rank,
                    label,
                    error,
                )


@contextmanager
def _wrapped(hooks: list[tuple[Any, str]], wrapper: Callable[..., None]) -> Iterator[None]:
    """Within the block, ``wrapper(owner, event, hook, *arguments)`` takes the calls."""
    patches = Patches()
    for owner, event in hooks:
        patches.wrap(owner, event, partial(wrapper, owner, event))
    try:
        yield
    finally:
        patches.undo()


def _save_after_the_module(events: LoopEvents) -> None:
    """Let checkpoint callbacks follow the module's ``on_train_batch_end``, as they follow its ``on_train_epoch_end``.

    That hook is where moving averages of weights are updated, and a resumed run could not make up for it.
    """
    waiting: list[Callable[[], None]] = []

    def save() -> None:
        while waiting:
            waiting.pop(0)()

    for callback in events.trainer.checkpoint_callbacks:
        events.patches.wrap(callback, BATCH_END, lambda hook, *a, **kw: waiting.append(partial(hook, *a, **kw)))
    events.around_module_hooks(Order.RESUME, f".{BATCH_END}", after=save)


def _overrides(owner: Any, event: str) -> bool:
    base = LightningModule if isinstance(owner, LightningModule) else Callback
    hook = getattr(owner, event)
    return callable(hook) and getattr(hook, "__func__", None) is not getattr(base, event)


@contextmanager
def at_epoch_start(trainer: Trainer, epoch: int, step: int, is_over: bool) -> Iterator[None]:
    """Within the block the counters are those of that moment. What the block logs, saves or asks for is dropped."""
    fit, patches = trainer.fit_loop, Patches()
    loop, metrics = fit.epoch_loop, names.callback_metrics(trainer)
    for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
        for name in ("ready", "started", "processed", "completed"):
            patches.set(tracker, name, epoch + (name == "ready"))
    patches.set(loop.automatic_optimization.optim_progress.optimizer.step.total, "completed", step)
    patches.set(loop.manual_optimization.optim_step_progress.total, "completed", step)
    patches.set(trainer, "should_stop", trainer.should_stop)
    patches.set(trainer, "save_checkpoint", _nothing)
    patches.wrap(torch, "save", _unless_saved)
    for logger in trainer.loggers:
        patches.set(logger, "log_metrics", _nothing)
    for optimizer in trainer.optimizers:  # it has been loaded with all its groups
        patches.set(optimizer, "add_param_group", _nothing)
    earlier = dict(metrics)
    try:
        yield
    finally:
        patches.undo()
        metrics.update(earlier)
    store = names.results(loop)
    for key in [key for key in store if key.startswith(f"{EPOCH_START}.")]:
        del store[key]
    if is_over:  # Lightning's own end hooks would have taken this back
        names.skip_backward.set(trainer, False)


def _unless_saved(save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """The file has the weights of that moment, and the module has later ones."""
    if not (isinstance(f, str | os.PathLike) and os.path.exists(f)):
        save(obj, f, *args, **kwargs)


def _nothing(*_: Any, **__: Any) -> None:
    pass
