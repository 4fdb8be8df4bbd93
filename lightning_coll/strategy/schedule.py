"""The schedulers' states and the optimizers' settings, kept from before the end hooks of an epoch that is cut short."""

import copy
import pickle
from typing import Any

from lightning.pytorch import Trainer

Schedule = dict[str, Any]


def schedule_of(trainer: Trainer) -> Schedule:
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    groups = [
        [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]
    return copy.deepcopy({"schedulers": schedulers, "groups": groups})


def if_changed(trainer: Trainer, earlier: Schedule | None) -> Schedule | None:
    """``earlier``, or None if it still holds: the checkpoint's usual entries then count, and can be edited."""
    return earlier if earlier and pickle.dumps(earlier) != pickle.dumps(schedule_of(trainer)) else None


def write_schedule(checkpoint: dict[str, Any], schedule: Schedule) -> None:
    checkpoint["lr_schedulers"] = schedule["schedulers"]
    for saved, groups in zip(checkpoint.get("optimizer_states", ()), schedule["groups"], strict=False):
        for group, earlier in zip(saved["param_groups"], groups, strict=False):
            group.update(earlier)
