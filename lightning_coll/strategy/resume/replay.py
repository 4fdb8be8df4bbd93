"""Takes a resumed run from its position to the very moment of the save, which may lie a few batches or hooks later."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

from lightning_coll.engines.resume import saved_values
from lightning_coll.engines.resume.attributes import Backup
from lightning_coll.engines.resume.module_state import set_buffers
from lightning_coll.engines.resume.packing import row
from lightning_coll.engines.resume.position import WITHIN, Position
from lightning_coll.engines.resume.saved_values import Values
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.resume.old_records import Record
from lightning_coll.strategy.resume.user_hooks import (
    BATCH_END,
    EPOCH_END,
    EPOCH_START,
    VALIDATION_END,
    UserHooks,
    hook_owners,
)
from lightning_coll.strategy.resume.user_state import UserState, new_history


class Replay:
    """``saved`` has the checkpoint's ``lr_schedulers``."""

    def __init__(self, context: RunContext, hooks: UserHooks, state: UserState, record: Record, saved: Record) -> None:
        self._context, self._trainer, self._hooks, self._state = context, context.trainer, hooks, state
        self._record, self._saved = record, saved
        self._event, self._owed = record["hooks"]["event"], record["hooks"]["owed"]
        same_world = record["world"] == context.world_size
        table = record["held"]
        self._same_ranks = table is not None and same_world and len(table["rows"]) == context.world_size
        self._own: dict[str, Any] = {"values": {}, "closing": None, "validations": {}, "globals": {}}
        self.done: int = record["position"]["done"]
        """The position's count of batches, on this world size."""
        self._ahead = record["hooks"]["ahead"] if same_world else [0, 0]
        """The batches beyond the position whose end hooks had finished, and had begun."""
        self._loaded: list[tuple[int, Backup]] = []
        self._must_stop = False
        state.history = new_history()
        if table is not None:
            own = row(table, context.rank % len(table["rows"]), context.device)
            if self._same_ranks:
                self._own, state.history = own, state.history | own["history"]
            else:
                starts = {epoch: {**start, "values": {}} for epoch, start in own["history"]["starts"].items()}
                state.history |= own["history"] | {"starts": starts, "loaders": {}, "routine": {}}

    @property
    def validations(self) -> dict[int, dict[str, Any]]:
        """The values and buffers that each validation of the open window has left. It is not run again."""
        return self._own["validations"]

    def ask_to_stop(self) -> None:
        """Now, or after the batch in which the earlier run was asked to."""
        self._must_stop = self._ahead[1] > 0 and not self._record["closed"]
        self._trainer.should_stop |= not self._must_stop

    def make_loaders(self, make: Callable[[], None]) -> None:
        """``train_dataloader()`` finds the values that it would have found."""
        state, epoch, last = self._state, names.data_epoch(self._trainer), self._state.history["loaders"]
        if last and epoch - last["epoch"] < names.reload_period(self._trainer):
            state.write(last["values"])
            make()
            state.write(self._own["values"])
        else:
            state.write(self._own["values"])
            state.note_reload(epoch)
            make()
            self._own["values"] |= state.values(afresh=True) if self._same_ranks else {}

    def restore(self, at: Position, is_over: bool) -> None:
        """Bring the user's objects to ``at``, or with ``is_over`` to where the earlier run left them."""
        state, under_way = self._state, at.epoch if at.stage == WITHIN else -1
        if self._ahead[1] > 0 and not is_over:  # hooks are about to count some batches for a second time
            owners = set(hook_owners(self._trainer))
            late = owners & set(self._owed if self._event == BATCH_END else ())
            self._loaded = [
                (self._ahead[0], state.loaded_state(late)),
                (self._ahead[1], state.loaded_state(owners - late)),
            ]
        owners, steps = self._starts_to_replay(at)
        state.replay(steps, owners, -1 if is_over and self._record["closed"] else under_way, self._saved)
        if self._event == EPOCH_START and not is_over:
            with state.watching(at.epoch):
                state.replay({at.epoch: self._trainer.global_step}, owners - set(self._owed), at.epoch, self._saved)
        values = self._own["closing"] if is_over else None
        state.write((values or self._own["values"]) if self._same_ranks else self._values_on_other_ranks())
        if (is_over and self._record["closed"]) or (self._event == EPOCH_END and not (at.last or is_over)):
            self._event = None

    def _starts_to_replay(self, at: Position) -> tuple[set[str], dict[int, int]]:
        """Whose start hooks, and for each epoch the step at its start."""
        owners, history = hook_owners(self._trainer), self._state.history
        if self._record["held"] is None:  # nothing says what hooks have done, so only those that are known run again
            known = GradientAccumulationScheduler | StochasticWeightAveraging
            epoch = at.epoch - (at.stage != WITHIN)
            steps = {epoch: self._trainer.global_step} if epoch >= 0 else {}
            return {name for name, owner in owners.items() if isinstance(owner, known)}, steps
        epochs = {epoch for epochs in self._state.epochs_that_count().values() for epoch in epochs if epoch < at.epoch}
        starts = history["starts"]
        own = {epoch: starts[epoch]["step"] for epoch in epochs & starts.keys()}
        if at.stage == WITHIN:
            own[at.epoch] = starts.get(at.epoch, {}).get("step", self._trainer.global_step)
        ranks = self._context.control.gather("resume (the epochs to start again)", own)  # a hook may use collectives
        return set(owners), {epoch: step for steps in ranks for epoch, step in steps.items()}

    def _values_on_other_ranks(self) -> Values:
        context, saved = self._context, self._record["held"]
        if saved is None:
            return {}
        ranks = [row(saved, rank, context.device)["values"] for rank in range(len(saved["rows"]))]
        return saved_values.on_other_ranks(ranks, context.rank, self._state.alike_on_all_ranks(ranks[0]))

    def rest_of(self, event: str) -> AbstractContextManager[None]:
        """Around Lightning's own pass through the hooks of ``event``, the first time."""
        if event != self._event:
            return nullcontext()
        self._event = None
        return self._hooks.only(event, self._owed, self._set_global_generators)

    def after_batch(self) -> None:
        trainer, begun = self._trainer, names.batches_begun(self._trainer)
        ahead = begun - self.done
        for count, backup in self._loaded:
            if count == ahead:
                backup.put_back()
        if left := self.validations.get(begun):
            self._state.write(left["values"])
            set_buffers(trainer.lightning_module, left["buffers"])
            if not trainer.lightning_module.automatic_optimization:  # it has cleared what the user was accumulating
                trainer.lightning_module.on_validation_model_zero_grad()
        if ahead != self._ahead[1]:
            return
        trainer.should_stop |= self._must_stop
        if self._event == VALIDATION_END:
            self._set_global_generators()
            trainer.validating = True
            self._hooks.call(VALIDATION_END, self._owed)
            trainer.training = True
        elif self._event == BATCH_END and not self._record["hooks"]["ahead"][1]:
            self._set_global_generators()
            self._hooks.call(BATCH_END, self._owed, self._own.get("outputs"), None, begun - 1)

    def _set_global_generators(self) -> None:
        saved_values.write(self._own["globals"], saved_values.global_generators(), self._context.device)
