"""The only file that patches the Trainer's loops. Each replaced method is an event, which adapters listen to."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import cached_property, partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_coll.strategy.patches import Patches

Action = Callable[[], object]

REPLACED: list[tuple[str | type, str]] = []
"""Owners and their methods, for the check at start-up."""


class Order(IntEnum):
    """Listeners nest in this order: the first is told first that an event begins, and last that it has ended.

    Of two listeners in one place, the later one encloses the earlier.
    """

    RANDOM_STREAMS = auto()
    CALLBACKS = auto()
    PREEMPTION = auto()
    PARALLEL = auto()
    WATCHDOG = auto()
    METRICS = auto()
    RESUME = auto()
    DATA = auto()
    CHECKPOINTS = auto()


class Event:
    """One method of some objects. It is replaced only once somebody listens."""

    def __init__(self, patches: Patches, owners: Iterable[Any], method: str) -> None:
        self._patches, self._method = patches, method
        self._originals = [(owner, getattr(owner, method)) for owner in owners]
        self._listeners: list[tuple[Order, Callable[..., Any], bool]] = []

    def before(self, order: Order, action: Action) -> None:
        self.around(order, partial(_before, action))

    def after(self, order: Order, action: Action) -> None:
        """Not after an exception."""
        self.around(order, partial(_after, action))

    def skip(self) -> None:
        self.around(max(Order), lambda *_: None)

    def around(self, order: Order, listener: Callable[..., Any], with_owner: bool = False) -> None:
        """``listener(proceed, *arguments)`` takes the call. ``with_owner`` puts the method's object before these."""
        self._listeners.append((order, listener, with_owner))
        self._listeners.sort(key=lambda entry: -entry[0])
        for owner, proceed in self._originals:
            for _, outer, wants_owner in self._listeners:
                proceed = partial(outer, owner, proceed) if wants_owner else partial(outer, proceed)
            self._patches.set(owner, self._method, proceed)


def _before(action: Action, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    action()
    return proceed(*args, **kwargs)


def _after(action: Action, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = proceed(*args, **kwargs)
    action()
    return result


def _with_count(divide: Callable[[Any, Any], Any], count: float, output: Any, _: int) -> Any:
    return divide(output, count)


def _event(method: str, *owners: str | type) -> cached_property[Event]:
    """An owner is a path that starts at the Trainer, or a class of callbacks."""
    REPLACED.extend((owner, method) for owner in owners)

    def find(trainer: Any, owner: str | type) -> list[Any]:
        if isinstance(owner, type):
            return [callback for callback in trainer.callbacks if isinstance(callback, owner)]
        return [attrgetter(owner)(trainer) if owner else trainer]

    return cached_property(
        lambda events: Event(events.patches, [one for owner in owners for one in find(events.trainer, owner)], method)
    )


_TRAINER, _FIT, _EPOCH = "", "fit_loop", "fit_loop.epoch_loop"
_VALIDATION, _PREDICTION = f"{_EPOCH}.val_loop", "predict_loop"
_EVALUATIONS = _VALIDATION, "validate_loop", "test_loop"
_AUTOMATIC, _MANUAL = f"{_EPOCH}.automatic_optimization", f"{_EPOCH}.manual_optimization"
_RESULTS = [f"{loop}._results" for loop in (_EPOCH, *_EVALUATIONS)]
_LOGGING, _PRECISION = "_logger_connector", "precision_plugin"
REPLACED.append((_AUTOMATIC, "output_result_cls.from_training_step_output"))


class LoopEvents:
    """The events of one ``fit``, ``validate``, ``test`` or ``predict``, in the order of a run."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self.trainer, self.patches = trainer, patches
        self._hooks: _Hooks | None = None

    # Set-up
    install_signal_handlers = _event("register_signal_handlers", "_signal_connector")
    read_checkpoint = _event("resume_start", "_checkpoint_connector")
    load_fit_state = _event("load_state_dict", _FIT)
    all_loops = _event("_run_stage", _TRAINER)

    # Data
    set_up_training_data = _event("setup_data", _FIT)
    request_training_loaders = _event("dataloader", f"{_FIT}._data_source")
    add_sampler = _event("_prepare_dataloader", "_data_connector")
    load_loader_states = _event("_load_combined_loader_states", _FIT)

    # Training
    fit = _event("run", _FIT)
    fit_reset = _event("reset", _FIT)
    epoch_start_hooks = _event("on_advance_start", _FIT)
    epoch_batches = _event("run", _EPOCH)
    epoch_reset = _event("reset", _EPOCH)
    epoch_fetcher_start = _event("on_run_start", _EPOCH)
    batch = _event("advance", _EPOCH)
    """From the fetch to the end of ``on_train_batch_end``."""
    share_sigterm = _event("_broadcast_sigterm_tensor", _EPOCH)
    fetch_start = _event("_on_before_fetch", _EPOCH)
    fetch_end = _event("_on_after_fetch", _EPOCH)
    optimization = _event("run", _AUTOMATIC, _MANUAL)
    """The step, with its backward pass and update."""
    optimizer_step = _event("optimizer_step", "strategy")
    training_step = _event("training_step", "strategy")
    unscaled_loss = _event("pre_backward", "strategy")
    backward = _event("backward", _PRECISION)
    after_backward_hooks = _event("post_backward", _PRECISION)
    closure_end = _event("_after_closure", _PRECISION)
    clip = _event("clip_gradients", _PRECISION)
    clip_by_norm = _event("clip_grad_by_norm", _PRECISION)
    clip_by_value = _event("clip_grad_by_value", _PRECISION)
    batch_processed = _event("increment_processed", f"{_EPOCH}.batch_progress")
    """After the update, before the ``on_train_batch_end`` hooks."""
    step_schedulers = _event("update_lr_schedulers", _EPOCH)
    batch_end = _event("on_advance_end", _EPOCH)
    """What follows the batch's hooks, which includes any validation."""
    validation_is_due = _event("_should_check_val_fx", _EPOCH)
    epoch_end_hooks = _event("on_advance_end", _FIT)
    train_end_hooks = _event("on_run_end", _FIT)

    # Validation, test and prediction
    validation = _event("run", _VALIDATION)
    """Only within ``fit``, the sanity check included."""
    set_up_evaluation_data = _event("setup_data", *_EVALUATIONS, _PREDICTION)
    evaluation_reset = _event("reset", *_EVALUATIONS, _PREDICTION)
    evaluation_fetch_end = _event("_on_after_fetch", *_EVALUATIONS)
    evaluation_batch = _event("_evaluation_step", *_EVALUATIONS)
    prediction_batch = _event("_predict_step", _PREDICTION)
    evaluation_loader_end = _event("_store_dataloader_outputs", *_EVALUATIONS)
    evaluation_end = _event("on_run_end", *_EVALUATIONS)
    prediction_end = _event("on_run_end", _PREDICTION)
    validation_end_hooks = _event("_on_evaluation_end", _VALIDATION)

    # Logged values
    log_value = _event("log", *_RESULTS)
    add_logged_value = _event("update_metrics", *_RESULTS)
    read_logged_values = _event("metrics", *_RESULTS)
    logging_batch_start = _event("on_batch_start", _LOGGING)
    """A batch of any loop is on its device, and no callback has seen it."""
    logging_batch_end = _event("on_batch_end", _LOGGING)
    logging_epoch_end = _event("on_epoch_end", _LOGGING)
    write_evaluation_step = _event("update_eval_step_metrics", _LOGGING)
    scheduler_reads_monitor = _event("_get_monitor_value", _EPOCH)
    checkpoint_reads_monitor = _event("_monitor_candidates", ModelCheckpoint)
    early_stopping_check = _event("_run_early_stopping_check", EarlyStopping)

    # Saving
    save_checkpoint = _event("save_checkpoint", _TRAINER)
    checkpoint_exists = _event("file_exists", ModelCheckpoint)
    save_last = _event("_save_last_checkpoint", ModelCheckpoint)
    link_last = _event("_link_checkpoint", ModelCheckpoint)

    def divide_loss_by(self, count: float) -> None:
        """In place of ``accumulate_grad_batches``."""
        loop = self.trainer.fit_loop.epoch_loop.automatic_optimization
        divide = loop.output_result_cls.from_training_step_output
        result = SimpleNamespace(from_training_step_output=partial(_with_count, divide, count))
        self.patches.set(loop, "output_result_cls", result)

    def around_module_hooks(
        self, order: Order, ending: str, before: Action | None = None, after: Action | None = None
    ) -> None:
        """Listen to the LightningModule's hooks whose names have this ``ending``."""
        self._listen(_HookListener(order, ("[LightningModule]",), ending, before, after))

    def around_all_hooks(self, order: Order, name: str, before: Action, after: Action | None) -> None:
        """``before`` precedes everybody's hook of this name. ``after`` follows the last: that of a (data) module."""
        self._listen(_HookListener(order, ("[Callback]",), f".{name}", before, None))
        self._listen(_HookListener(order, ("[LightningModule]", "[LightningDataModule]"), f".{name}", before, after))

    def _listen(self, listener: "_HookListener") -> None:
        if self._hooks is None:
            self._hooks = _Hooks(self.trainer.profiler)  # type: ignore[attr-defined]
            self.patches.set(self._hooks.profiler, "profile", self._hooks)
        self._hooks.add(listener)


class _HookListener(NamedTuple):
    order: Order
    owners: tuple[str, ...]
    ending: str
    before: Action | None
    after: Action | None


class _Hooks:
    """Stands in for ``profiler.profile``. That is told of each call of a hook, so their owners stay untouched."""

    def __init__(self, profiler: Any) -> None:
        self.profiler, self._profile = profiler, profiler.profile
        self._listeners: list[_HookListener] = []
        self._by_name: dict[str, list[_HookListener]] = {}

    def __reduce__(self) -> tuple:
        return getattr, (self.profiler, "profile")

    def add(self, listener: _HookListener) -> None:
        self._listeners = sorted([*self._listeners, listener], key=lambda one: -one.order)
        self._by_name.clear()

    def __call__(self, name: str) -> Any:
        listeners = self._by_name.get(name)
        if listeners is None:
            listeners = self._by_name[name] = [
                one for one in self._listeners if name.startswith(one.owners) and name.endswith(one.ending)
            ]
        return self._around(name, listeners) if listeners else self._profile(name)

    @contextmanager
    def _around(self, name: str, listeners: list[_HookListener]) -> Iterator[Any]:
        for listener in reversed(listeners):
            if listener.before is not None:
                listener.before()
        with self._profile(name) as result:
            yield result
        for listener in listeners:
            if listener.after is not None:
                listener.after()
