"""All that differs between the releases of Lightning that we run on. Each is told by its features, not its number."""

import inspect
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.callbacks import EarlyStopping, early_stopping
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

TESTED = "2.5.6 and 2.6.6"


def describe_missing(names: Iterable[str]) -> str:
    package = Trainer.__module__.partition(".")[0]
    version = getattr(sys.modules[package], "__version__", "")
    return (
        f"lightning_coll cannot run on {package} {version}, which has removed or changed: {'; '.join(names)}. "
        f"Upgrade lightning-coll, or install a release of {package} that it was tested with: {TESTED}."
    )


@contextmanager
def importing_from_lightning() -> Iterator[None]:
    """An ``AttributeError`` would not do: Python takes one from a lazy import to mean that our own name is missing."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(describe_missing([f"a name that we import ({error})"])) from error


# New in 2.6

AVERAGING_CALLBACKS = tuple(
    getattr(callbacks, name) for name in ("WeightAveraging", "StochasticWeightAveraging") if hasattr(callbacks, name)
)
HAS_WEIGHTS_ONLY = "weights_only" in inspect.signature(Trainer.fit).parameters
_REASONS: Any = getattr(early_stopping, "EarlyStoppingReason", None)


def weights_only_in_force(given: bool | None) -> bool | None:
    """Where ``fit`` has no such argument, Lightning trusts every checkpoint, and the user could not tell us to."""
    return given if HAS_WEIGHTS_ONLY else False


def weights_only_keyword(weights_only: bool | None) -> dict[str, Any]:
    """For a call that loads a checkpoint through Lightning or a plugin."""
    return {"weights_only": weights_only} if HAS_WEIGHTS_ONLY else {}


def without_unknown_defaults(target: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A config lists every argument of the latest Trainer. An earlier one acts as the new argument's default does."""
    new = "enable_autolog_hparams"
    is_trainer = isinstance(target, type) and issubclass(target, Trainer)
    if is_trainer and arguments.get(new) is True and new not in inspect.signature(Trainer.__init__).parameters:
        return {name: value for name, value in arguments.items() if name != new}
    return arguments


def validates_by_the_clock(trainer: Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def has_asked_to_stop(stopper: EarlyStopping, metrics: dict[str, Tensor]) -> bool:
    if _REASONS is not None:
        return bool(stopper.stopping_reason != _REASONS.NOT_STOPPED)
    if stopper.stopped_epoch > 0 or stopper.wait_count >= max(stopper.patience, 1):
        return True
    # A stop in epoch 0 leaves no mark, unless the patience ran out.
    if stopper.monitor not in metrics:
        return False
    value, good, bad = metrics[stopper.monitor], stopper.stopping_threshold, stopper.divergence_threshold
    return bool(
        (stopper.check_finite and not value.isfinite())
        or (good is not None and stopper.monitor_op(value, good))
        or (bad is not None and stopper.monitor_op(-value, -bad))
    )


def withdraw_stop(stopper: EarlyStopping) -> None:
    if _REASONS is None:
        stopper.stopped_epoch = 0
    else:
        stopper.stopping_reason = _REASONS.NOT_STOPPED


# Changed after 2.6


def sigterm_exception() -> SIGTERMException:
    """With the exit code of a terminated process. Later releases set that themselves, and take no argument."""
    exception = SIGTERMException()
    exception.code = 128 + signal.SIGTERM
    exception.args = (exception.code,)
    return exception
