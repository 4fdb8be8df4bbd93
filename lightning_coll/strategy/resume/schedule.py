"""Keeps the optimizers and schedulers from hooks that a resumed run calls for a second time."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.engines.parallel.sharded_state import is_sharded
from lightning_coll.engines.resume.attributes import Backup, Slot
from lightning_coll.strategy.parallel.adapter import ParallelAdapter

Schedule = dict[str, Any]
"""The schedulers' states and the optimizers' settings."""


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


def set_schedule(trainer: Trainer, schedule: Schedule) -> None:
    """On the live objects, since an optimizer's ``state_dict`` may have any layout."""
    for config, state in zip(trainer.lr_scheduler_configs, schedule["schedulers"], strict=False):
        config.scheduler.load_state_dict(state)
    for optimizer, groups in zip(trainer.optimizers, schedule["groups"], strict=False):
        for group, earlier in zip(optimizer.param_groups, groups, strict=False):
            for name, value in earlier.items():
                if isinstance(group.get(name), Tensor) and isinstance(value, Tensor):
                    value = group[name].copy_(value)
                group[name] = value


@contextmanager
def optimizers_kept(parallel: ParallelAdapter, trainer: Trainer, saved: dict[str, Any]) -> Iterator[dict[int, Tensor]]:
    """Undo what the block does to their state. One that the block puts in another's place gets that one's state.

    ``saved`` has the checkpoint's ``lr_schedulers``. The block notes, by ``id``, which new parameters gave way to old.
    """
    optimizers, schedule = list(trainer.optimizers), schedule_of(trainer)
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    with parallel.own_shares():
        kept = [Backup(dict(_state_slots(optimizer))) for optimizer in optimizers]
    stand_ins: dict[int, Tensor] = {}
    yield stand_ins
    with parallel.own_shares():
        for state in kept:
            state.put_back()
    for old, new in zip(optimizers, trainer.optimizers, strict=False):
        if new is not old:
            for group in new.param_groups:
                group["params"] = [stand_ins.get(id(param), param) for param in group["params"]]
            whole = trainer.strategy.optimizer_state(old)
            parallel.core.load_optimizer(new, trainer.strategy.broadcast(whole) if is_sharded(old) else whole)
    states = dict(enumerate(saved["lr_schedulers"]))
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if index < len(schedulers) and config.scheduler is schedulers[index]:
            states[index] = schedule["schedulers"][index]
    set_schedule(trainer, {**schedule, "schedulers": list(states.values())})


def _state_slots(optimizer: Optimizer) -> Iterator[tuple[str, Slot]]:
    """This rank's own state, as it lies in memory."""
    holder = {"groups": optimizer.param_groups}
    yield "groups", Slot(holder, "groups", optimizer.param_groups)
    for number, group in enumerate(optimizer.param_groups):
        yield f"group {number}", Slot(group, "params", group["params"])
    state = optimizer.state
    if not isinstance(state, dict):
        return
    if "state" in vars(optimizer):
        yield "state", Slot(optimizer, "state", state)
    for number, entry in enumerate(dict.values(state)):
        if isinstance(entry, dict):
            yield f"{number}", Slot({0: entry}, 0, entry)
            yield from ((f"{number}/{name}", Slot(entry, name, value)) for name, value in dict.items(entry))
