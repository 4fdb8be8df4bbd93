"""What ``self.log(on_epoch=True)`` has added up in a training epoch. Lightning's checkpoints leave it out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_coll.strategy.patches import Patches

Totals = dict[str, dict[str, Any]]
"""By the store's key: the arguments that it was logged with, and its states."""

_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"max": torch.maximum, "min": torch.minimum}


class EpochTotals:
    """Reads the totals, and carries saved ones into a resumed epoch.

    A saved total joins its key when that is next logged, so the module may have changed its arguments since.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._store = trainer.fit_loop.epoch_loop._results
        self._waiting: Totals = {}

    def read(self) -> Totals:
        """This rank's totals, which later batches will not change."""
        totals = dict(self._waiting)
        for key, logged in self._store.items():
            meta = logged.meta
            if logged.has_reset or not meta.on_epoch or not logged.update_called or meta.sync.group is not None:
                continue
            if logged.is_tensor:
                states = logged.metric_state  # Lightning replaces these, and never changes them in place
            elif meta.metric_attribute and _has_fixed_size(logged.value):
                states = {name: state.clone() for name, state in logged.value.metric_state.items()}
            else:
                continue
            arguments = {name: getattr(meta, name) for name in _ARGUMENTS}
            arguments |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
            arguments["rank_zero_only"] = meta.sync.rank_zero_only
            totals[key] = {"arguments": arguments, "states": states, "is_tensor": logged.is_tensor}
        return totals

    def resume(self, saved: Sequence[Totals], same_ranks: bool) -> None:
        """Take over the totals of the earlier run's ranks in ``saved``."""
        for totals in move_data_to_device(saved, self._trainer.strategy.root_device):
            for key, total in totals.items():
                if total["is_tensor"]:
                    states = _combined(total, self._waiting[key]["states"]) if key in self._waiting else total["states"]
                    self._waiting[key] = {**total, "states": states}
                elif same_ranks and (metric := self._metric(total)) is not None:
                    for name, state in total["states"].items():
                        setattr(metric, name, state.clone())
                    metric._update_count += 1
                    self._waiting[key] = total
        if self._waiting:
            self._patches.wrap(self._store, "update_metrics", torch.compiler.disable(self._join))

    def flush(self) -> None:
        """At the epoch's end: log what the resumed part has not."""
        for total in list(self._waiting.values()):
            value = torch.zeros_like(total["states"]["value"]) if total["is_tensor"] else self._metric(total)
            key = "{fx}.{name}".format(**total["arguments"])
            self._store.log(value=value, batch_size=0, sync_dist_fn=self._trainer.strategy.reduce, **total["arguments"])
            if total["is_tensor"]:
                vars(self._store[key]).update(total["states"])
        self._waiting.clear()

    def _join(self, original: Callable[..., None], key: str, *args: Any) -> None:
        original(key, *args)
        total, logged = self._waiting.pop(key, None), self._store[key]
        if total and total["is_tensor"] and logged.is_tensor and total["states"].keys() == logged.metric_state.keys():
            vars(logged).update(_combined(total, logged.metric_state))

    def _metric(self, total: dict[str, Any]) -> Any:
        found = dict(self._trainer.lightning_module.named_modules()).get(total["arguments"]["metric_attribute"])
        return found if isinstance(found, Metric) and found.metric_state.keys() == total["states"].keys() else None


def _combined(total: dict[str, Any], states: dict[str, Tensor]) -> dict[str, Tensor]:
    combine = _COMBINE.get(total["arguments"]["reduce_fx"], torch.add)
    return {name: combine(saved.to(states[name].device), states[name]) for name, saved in total["states"].items()}


def _has_fixed_size(metric: Metric) -> bool:
    """Lists of predictions would swell the checkpoint, and a wrapper keeps its state in other metrics."""
    states = metric.metric_state.values()
    is_wrapper = any(isinstance(child, Metric) for child in metric.children())
    return bool(states) and not is_wrapper and all(isinstance(state, Tensor) for state in states)
