"""Which requests to stop outlast the process, and the settings under which they do."""

import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy import lightning_versions as versions
from lightning_coll.strategy.user_code import callbacks_of


def limits_of(trainer: Trainer) -> dict[str, Any]:
    """As the script has set them: loading a checkpoint overwrites ``patience``."""
    times = [limit for limit in map(names.time_limit, callbacks_of(trainer, Timer)) if limit is not None]
    lengths, stoppers = (
        (trainer.max_epochs, trainer.max_steps, min(times, default=None)),
        trainer.early_stopping_callbacks,
    )
    return {
        "lengths": [math.inf if length is None or length < 0 else float(length) for length in lengths],
        "patience": {stopper.state_key: float(stopper.patience) for stopper in stoppers},
        "rules": [f"{s.min_delta} {s.stopping_threshold} {s.divergence_threshold}" for s in stoppers],
    }


def must_outlast(trainer: Trainer, interrupted: bool) -> bool:
    """A stop of the user's own that has taken effect may be a pause, as at a job's time limit, and does not."""
    metrics = names.callback_metrics(trainer)
    judged = any(versions.has_asked_to_stop(stopper, metrics) for stopper in trainer.early_stopping_callbacks)
    return bool(trainer.should_stop and (judged or interrupted or not names.may_stop_early(trainer)))


def still_stands(trainer: Trainer, asked: bool, then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the earlier run's stop holds for this one. A patience that the script has changed is obeyed."""
    is_longer = any(new > old for old, new in zip(then["lengths"], now["lengths"], strict=True))
    stands = asked and not is_longer and (then["patience"], then["rules"]) == (now["patience"], now["rules"])
    for stopper in trainer.early_stopping_callbacks:
        patience = now["patience"].get(stopper.state_key)
        if patience != then["patience"].get(stopper.state_key, patience):
            stopper.patience = int(patience) if math.isfinite(patience) else patience
        if not stands:
            versions.withdraw_stop(stopper)
    return stands
