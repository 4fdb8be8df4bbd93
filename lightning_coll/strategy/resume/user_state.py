"""What the user's objects hold outside their ``state_dict``: generators, and all that ``on_train_epoch_start`` set.

Numbers and small tensors are saved. Other objects cannot be, so a resumed run calls the start hooks again, of the epoch
under way and of the earlier ones whose changes still count. What came from the checkpoint is put back afterwards.
"""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_coll.engines.data.generators import is_generator
from lightning_coll.engines.data.streams import generators_kept
from lightning_coll.engines.parallel.digest import tree_digest
from lightning_coll.engines.resume import saved_values
from lightning_coll.engines.resume.attributes import Backup, ChangeDetector, Slots, find, is_spent
from lightning_coll.engines.resume.module_state import count_hooks, drop_surplus_hooks, read_flags, set_flags
from lightning_coll.engines.resume.saved_values import ValueReader, Values, can_save, same, saved_form
from lightning_coll.process.logs import get_logger
from lightning_coll.process.packages import package_of
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.parallel.adapter import ParallelAdapter
from lightning_coll.strategy.resume.schedule import optimizers_kept
from lightning_coll.strategy.resume.user_hooks import (
    EPOCH_START,
    MODULE,
    UserHooks,
    at_epoch_start,
    hook_owners,
    lightning_attributes,
)

log = get_logger(__name__)

_PATIENCE = 120
"""Seconds for start hooks that build on each other, of which a late resume may have hundreds to call."""
_CLOSED = (Trainer, Strategy, Logger, Callback, Optimizer, LRScheduler, Metric)

History = dict[str, Any]
"""``writers``: by path, the epochs whose start hooks made its value. ``starts``: by epoch, the step and the values
that those hooks found. ``loaders``: the epoch of the last reload, and the values that it found. ``stale``: paths
whose objects other code has since replaced or closed. ``routine``: paths of saved values that change with each epoch.
``layer_hooks``: how many hooks the layers have."""


def new_history() -> History:
    return {"writers": {}, "starts": {}, "loaders": {}, "stale": {}, "routine": {}, "layer_hooks": None}


def is_closed(value: Any) -> bool:
    is_machinery = package_of(type(value)) in ("lightning", "lightning_coll")
    return isinstance(value, _CLOSED) or (is_machinery and not isinstance(value, nn.Module | dict))


def _mark(value: Any) -> tuple[int, bool]:
    """Tells an object from its successor and from its closed self, and does not keep it alive."""
    return hash(value) if isinstance(value, str) else id(value), is_spent(value)


class UserState:
    def __init__(
        self, context: RunContext, hooks: UserHooks, parallel: ParallelAdapter, begin_stream: Callable[[str], None]
    ) -> None:
        self._context, self._trainer, self._hooks = context, context.trainer, hooks
        self._parallel, self._begin_stream = parallel, begin_stream
        self.history = new_history()
        self._reader: ValueReader | None = None
        self._has_started = False
        self._before_loading: ChangeDetector | None = None
        self._loaded: set[str] = set()
        self._left: dict[str, tuple[int, bool]] = {}
        """The marks of the objects that start hooks have left."""

    def _slots(self, leaves: bool = True) -> Slots:
        trainer = self._trainer
        roots = hook_owners(trainer) | {"datamodule": trainer.datamodule, "loaders": trainer.train_dataloader}  # type: ignore[attr-defined]
        slots = find(roots, is_closed, lightning_attributes(), leaves)
        settings: dict[str, Any] = {
            name: value for name, value in vars(trainer).items() if isinstance(value, int | float)
        }
        settings |= {f"optimizer {i}": optimizer for i, optimizer in enumerate(trainer.optimizers)}
        settings |= {f"scheduler {i}": config.scheduler for i, config in enumerate(trainer.lr_scheduler_configs)}
        return slots | find({"trainer": settings}, is_closed)  # a copy: they are noticed, and never written

    # Following

    def values(self, afresh: bool = False) -> Values:
        """Cheap enough for each step, unless it looks ``afresh`` for generators."""
        if afresh or self._reader is None:
            self._reader = self._reader_of(slots := self._slots(leaves=bool(self.history["writers"] or self._left)))
            self._take_stock(slots)
        return self._reader.read()

    def _take_stock(self, slots: Slots) -> None:
        for path, (identity, was_spent) in list(self._left.items()):
            now = _mark(slots[path].value) if path in slots else None
            if now is None or now[0] != identity or now[1] > was_spent:
                self.history["stale"][path] = True
                del self._left[path]
        if self._has_started:
            self.history["layer_hooks"] = count_hooks(self._trainer.lightning_module)

    def _note_left(self, paths: Collection[str], slots: Slots) -> None:
        for path in paths:
            self.history["stale"].pop(path, None)
            self._left.pop(path, None)
            if path in slots and not can_save(slots[path].value):
                self._left[path] = _mark(slots[path].value)

    def _reader_of(self, slots: Slots) -> ValueReader:
        # The training data and the global generators follow from the position.
        others = find({"loaders": self._trainer.train_dataloader}, is_closed) | saved_values.global_generators()
        theirs, written = {id(slot.value) for slot in others.values()}, self.history["writers"]
        return ValueReader(
            {
                path: slot
                for path, slot in slots.items()
                if (id(slot.value) not in theirs if is_generator(slot.value) else path in written)
                and not slot.is_weight
                and not path.startswith("trainer/")
            }
        )

    def write(self, values: Values) -> None:
        if values:
            saved_values.write(values, self._slots(), self._context.device)
            self._reader = None

    @contextmanager
    def watching(self, epoch: int) -> Iterator[None]:
        """Note what the start hooks in the block change."""
        self._reader = None
        if not self._hooks.order[EPOCH_START]:
            yield
            return
        writers, starts = self.history["writers"], self.history["starts"]
        before, self._has_started = ChangeDetector(self._slots()), True
        self._take_stock(before.slots)
        drawn = {path: saved_form(slot.value) for path, slot in before.slots.items() if is_generator(slot.value)}
        found = self._reader_of(before.slots).read() | drawn
        start = starts.setdefault(epoch, {"step": self._trainer.global_step, "values": found})
        yield
        now = self._slots()
        changes = before.changes(now)
        for path, state in drawn.items():
            if path in now and not same(state, saved_form(now[path].value)):
                changes[path] = False
            elif start["values"] is found:
                del found[path]
        for path, builds_on_earlier in changes.items():
            if now[path].is_weight and path.startswith(f"{MODULE}/"):
                continue
            if can_save(now[path].value) and epoch - 1 in writers.get(path, ()):
                self.history["routine"][path] = True
            elif not can_save(now[path].value):
                self.history["routine"].pop(path, None)
            self._note_left([path], now)
            writers[path] = [*writers.get(path, ()), epoch] if builds_on_earlier else [epoch]
            old = before.slots[path].value if path in before.slots else None
            if path in before.slots and can_save(old) and not isinstance(old, Tensor) and not is_generator(old):
                start["values"].setdefault(path, saved_form(old))
        needed = {epoch, *(number for epochs in writers.values() for number in epochs)}
        self.history["starts"] = {number: start for number, start in starts.items() if number in needed}
        self._reader = None

    def note_reload(self, epoch: int) -> None:
        writers = self.history["writers"]
        self.history["writers"] = {path: epochs for path, epochs in writers.items() if not path.startswith("loaders/")}
        self.history["loaders"] = {"epoch": epoch, "values": self.values(afresh=True)}

    def before_loading(self) -> None:
        self._before_loading = ChangeDetector(self._slots())

    def after_loading(self) -> None:
        """Whatever loading has set is state that the checkpoint holds, by whichever hook it got there."""
        before, self._before_loading = self._before_loading, None
        if before is not None:
            now = self._slots()
            self._loaded = before.changes(now).keys() | before.grown(now)

    # Resuming

    def epochs_that_count(self) -> dict[str, list[int]]:
        """By path, the epochs whose start hooks must run again for its sake."""
        idle = self.history["stale"] | self.history["routine"]
        return {path: epochs for path, epochs in self.history["writers"].items() if path not in idle}

    def loaded_state(self, owners: Collection[str] | None = None) -> Backup:
        """Copies of that state, apart from the module's weights."""
        chosen: Slots = {}
        for path, slot in self._slots().items():  # an owner comes before what it holds
            root = path.partition("/")[0]
            is_loaded = path in self._loaded or path.rpartition("/")[0] in chosen
            if is_loaded and (owners is None or root in owners) and not (root == MODULE and slot.is_weight):
                chosen[path] = slot
        return Backup(chosen, largest=2**26)  # loading may have made a dataset

    def replay(self, steps: dict[int, int], names: Collection[str], under_way: int, saved: dict[str, Any]) -> None:
        """Call the start hooks of ``names`` for the epochs in ``steps``."""
        self._has_started = bool(hooked := set(self._hooks.order[EPOCH_START]))
        # A script may give a callback to some ranks only.
        if not steps or not self._context.control.all_max("resume (start hooks)", [bool(hooked & set(names))])[0]:
            return
        trainer, module = self._trainer, self._trainer.lightning_module
        self._parallel.finish_weights()
        slots, writers, state = self._slots(), self.history["writers"], self.loaded_state()
        weights = Backup(
            {path: slot for path, slot in slots.items() if slot.is_weight and path.startswith(f"{MODULE}/")}
        )
        # What the script has set is a better guess than what is known to be outdated.
        stale = {path for path in self.history["stale"] if under_way not in writers.get(path, ())}
        guesses = [slots[path] for path in stale & slots.keys() if slots[path].value is not None]
        first_hook = last_hook = RemovableHandle.next_id
        stacks = [(stack, len(stack)) for stack in module.modules() if isinstance(stack, nn.Sequential | nn.ModuleList)]
        flags = read_flags(module)
        with generators_kept(), optimizers_kept(self._parallel, trainer, saved) as stand_ins:
            for epoch in self._in_good_time(sorted(steps), under_way):
                self.write(self.history["starts"].get(epoch, {}).get("values", {}))
                with at_epoch_start(trainer, epoch, steps[epoch], is_over=epoch != under_way):
                    self._begin_stream("epoch start")
                    self._hooks.call(EPOCH_START, names)
                last_hook = last_hook if epoch == under_way else RemovableHandle.next_id
            if (counts := self.history["layer_hooks"]) is not None:  # the end hooks that removed them do not run
                drop_surplus_hooks(module, counts, range(first_hook, last_hook))
            for slot in guesses:
                slot.set(slot.value)
            for stack, length in stacks:  # layers with weights were there already, or the checkpoint would not load
                if any(True for layer in list(stack)[length:] for _ in layer.parameters()):
                    del stack[length:]
            state.put_back()
            now = self._slots()
            stand_ins.update({id(now[path].value): slot.value for path, slot in weights.slots.items() if path in now})
            weights.put_back(now)
        set_flags(module, flags)
        self._note_left(writers.keys() - stale, self._slots())

    def _in_good_time(self, epochs: list[int], under_way: int) -> Iterator[int]:
        """Once time is up, only those that were the last to change something."""
        paths, deadline = self.epochs_that_count(), time.monotonic() + _PATIENCE
        final, skipped = {under_way, *(own[-1] for own in paths.values())}, set()
        for epoch in epochs:
            own_view = [time.monotonic() > deadline, epoch in final, any(epoch in own for own in paths.values())]
            is_late, is_final, is_link = self._context.control.all_max(
                "resume (the next epoch to start again)", own_view
            )
            if is_late and is_link and not is_final:
                skipped.add(epoch)
            else:
                yield epoch
        if inexact := [path for path, own in paths.items() if skipped.intersection(own)]:
            log.warning(
                "On rank %d, the resume has left out on_train_epoch_start for %d earlier epochs, to save time. So %s, "
                "which it changes in place, is not as it was. Save that in on_save_checkpoint.",
                self._context.rank,
                len(skipped),
                ", ".join(inexact),
            )

    def alike_on_all_ranks(self, paths: Collection[str]) -> list[str]:
        slots = self._slots()
        own = {path: tree_digest(ValueReader({path: slots[path]}).read()) for path in paths if path in slots}
        ranks = self._context.control.gather("resume (what the ranks hold alike)", own)
        return [path for path in own if all(rank.get(path) == own[path] for rank in ranks)]
