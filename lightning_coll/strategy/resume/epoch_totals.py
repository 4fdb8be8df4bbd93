"""What ``self.log(on_epoch=True)`` and torchmetrics objects have added up. Lightning's checkpoints leave it out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from lightning_coll.process.versions import metric_state
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.resume.user_hooks import hook_owners

Totals = dict[str, dict[str, Any]]
"""By the store's key: the arguments that it was logged with, and its states. By path: a metric object's states."""

_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"max": torch.maximum, "min": torch.minimum}
_MERGING = (dim_zero_sum, dim_zero_max, dim_zero_min, dim_zero_cat)
_WRAPPERS_NOTES = ("_num_vals_seen", "min_val", "max_val")
"""What ``Running`` and ``MinMaxMetric`` keep in plain attributes."""


class EpochTotals:
    """Reads the totals, and carries saved ones into a resumed epoch.

    A saved total joins its key when that is next logged, so the module may have changed its arguments since.
    """

    def __init__(self, events: LoopEvents) -> None:
        self._trainer, self._events = events.trainer, events
        self._store = names.results(events.trainer.fit_loop.epoch_loop)
        self._waiting: Totals = {}
        self._objects: dict[str, Metric] | None = None

    def read(self) -> Totals:
        """This rank's totals, which later batches will not change."""
        totals = dict(self._waiting)
        for key, logged in self._store.items():
            meta = logged.meta
            if logged.has_reset or not meta.on_epoch or not logged.update_called or meta.sync.group is not None:
                continue
            if logged.is_tensor:
                states = metric_state(logged)  # Lightning replaces these, and never changes them in place
            elif meta.metric_attribute:
                states = {}
            else:
                continue
            arguments = {name: getattr(meta, name) for name in _ARGUMENTS}
            arguments |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
            arguments["rank_zero_only"] = meta.sync.rank_zero_only
            totals[key] = {"arguments": arguments, "states": states, "is_tensor": logged.is_tensor}
        return totals | self._object_states()

    def look_again(self) -> None:
        """The module may have other metric objects from here on."""
        self._objects = None

    def _metric_objects(self) -> dict[str, Metric]:
        if self._objects is None:
            holders = {
                f"{name}.{key}": value
                for name, owner in hook_owners(self._trainer).items()
                for key, value in vars(owner).items()
                if isinstance(value, nn.Module)
            }
            layers = {"": self._trainer.lightning_module, **holders}.items()
            seen: set[nn.Module] = set()
            found = (pair for prefix, layer in layers for pair in layer.named_modules(seen, prefix))
            self._objects = {f"/{path}": layer for path, layer in found if isinstance(layer, Metric)}
        return self._objects

    def _object_states(self) -> Totals:
        used = {path: metric for path, metric in self._metric_objects().items() if metric.update_called}
        # Lightning resets those that validation has logged only after the hook in which checkpoints are saved.
        validation = names.results(self._trainer.fit_loop.epoch_loop.val_loop).values() if used else ()
        spent = {id(part) for v in validation if not v.is_tensor and not v.has_reset for part in v.value.modules()}
        return {path: _state_of(metric) for path, metric in used.items() if id(metric) not in spent}

    def resume(self, saved: Sequence[Totals], same_ranks: bool) -> None:
        """Take over the totals of the earlier run's ranks in ``saved``."""
        ranks = move_data_to_device(saved, self._trainer.strategy.root_device)
        self.look_again()
        restored = [
            path
            for path, metric in self._metric_objects().items()
            if _restore(metric, [totals[path] for totals in ranks if path in totals], same_ranks)
        ]
        for key, total in (pair for totals in ranks for pair in totals.items() if "arguments" in pair[1]):
            if total["is_tensor"]:
                states = _combined(total, self._waiting[key]["states"]) if key in self._waiting else total["states"]
                self._waiting[key] = {**total, "states": states}
            elif any(f"{path}.".startswith(f"/{total['arguments']['metric_attribute']}.") for path in restored):
                self._waiting[key] = total
        if self._waiting:
            self._events.add_logged_value.around(Order.RESUME, torch.compiler.disable(self._join), with_owner=True)

    def flush(self) -> None:
        """At the epoch's end: log what the resumed part has not."""
        for total in list(self._waiting.values()):
            value = torch.zeros_like(total["states"]["value"]) if total["is_tensor"] else self._metric(total)
            key = "{fx}.{name}".format(**total["arguments"])
            self._store.log(value=value, batch_size=0, sync_dist_fn=self._trainer.strategy.reduce, **total["arguments"])
            if total["is_tensor"]:
                vars(self._store[key]).update(total["states"])
        self._waiting.clear()

    def _join(self, store: Any, original: Callable[..., None], key: str, *args: Any) -> None:
        original(key, *args)
        if store is not self._store:
            return
        total, logged = self._waiting.pop(key, None), self._store[key]
        if total and total["is_tensor"] and logged.is_tensor and total["states"].keys() == metric_state(logged).keys():
            vars(logged).update(_combined(total, metric_state(logged)))

    def _metric(self, total: dict[str, Any]) -> Any:
        return self._metric_objects()[f"/{total['arguments']['metric_attribute']}"]


def _combined(total: dict[str, Any], states: dict[str, Tensor]) -> dict[str, Tensor]:
    combine = _COMBINE.get(total["arguments"]["reduce_fx"], torch.add)
    return {name: combine(saved.to(states[name].device), states[name]) for name, saved in total["states"].items()}


def _state_of(metric: Metric) -> dict[str, Any]:
    states = {
        name: state[:] if isinstance(state, list) else state.clone() for name, state in metric_state(metric).items()
    }
    joined = [name for name in states if metric._reductions[name] is dim_zero_cat]
    notes = {name: vars(metric)[name] for name in _WRAPPERS_NOTES if name in vars(metric) and name not in states}
    return {"states": states, "joined": joined, "notes": notes, "count": metric.update_count}


def for_saving(totals: Totals, room: int) -> tuple[Totals, list[str]]:
    """With lists of predictions joined. Also names the metric objects left out, whose states exceed ``room`` bytes."""
    kept, too_large = {}, []
    for key, total in totals.items():
        if "arguments" not in total:
            states = total["states"]
            parts = [part for state in states.values() for part in (state if isinstance(state, list) else [state])]
            if not all(isinstance(part, Tensor) and part.layout == torch.strided for part in parts):
                continue
            if (size := sum(part.nbytes for part in parts)) > room:
                too_large.append(key[1:])
                continue
            room -= size
            lists = [name for name in total["joined"] if isinstance(states[name], list) and states[name]]
            total = {**total, "states": states | {name: [dim_zero_cat(states[name])] for name in lists}}
        kept[key] = total
    return kept, too_large


def _restore(metric: Metric, saved: Sequence[dict[str, Any]], same_ranks: bool) -> bool:
    """Give ``metric`` the states of these ranks of the earlier run, merged as its own exchange would."""
    live = metric_state(metric)
    if not saved or any(total["states"].keys() != live.keys() for total in saved):
        return False
    merged: dict[str, Any] = {}
    for name, state in live.items():
        parts, reduce = [total["states"][name] for total in saved], metric._reductions[name]
        if isinstance(parts[0], list):
            merged[name] = [
                item.to("cpu" if metric.compute_on_cpu else metric.device) for part in parts for item in part
            ]
        elif len(parts) == 1 and (same_ranks or reduce in _MERGING):
            merged[name] = parts[0].to(metric.device, copy=True)
        elif reduce in _MERGING and isinstance(state, Tensor):
            merged[name] = reduce(parts if reduce is dim_zero_cat else torch.stack(parts)).to(metric.device)
        else:
            return False
    for name, state in (merged | saved[0]["notes"]).items():
        setattr(metric, name, state)
    metric._update_count, metric._computed = sum(total["count"] for total in saved), None
    return True
