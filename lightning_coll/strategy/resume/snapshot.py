"""The state that belongs to the position in the run, held while the live state moves on."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_coll.engines.resume.module_state import BufferCopies, TrainingModes, read_flags, set_flags
from lightning_coll.engines.resume.saved_values import ValueReader, Values, global_generators, small_part
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.resume.epoch_totals import EpochTotals, Totals
from lightning_coll.strategy.resume.schedule import Schedule, schedule_of
from lightning_coll.strategy.resume.user_hooks import VALIDATION_END, UserHooks
from lightning_coll.strategy.resume.user_state import UserState


class Snapshot:
    """A resumed run repeats an open window, an unfinished validation, and the end hooks of an epoch that was cut short.

    So a checkpoint gets the state from before them. It outlives the fit, for a save that comes after it.
    """

    def __init__(self, events: LoopEvents, hooks: UserHooks, state: UserState, totals: EpochTotals) -> None:
        self._trainer, self._module = events.trainer, events.trainer.lightning_module
        self._hooks, self._state, self._epoch_totals = hooks, state, totals
        self._buffers: BufferCopies | None = None
        self._before_validation: BufferCopies | None = None
        self._modes = TrainingModes(self._module)
        self._first_flags: dict[str, bool] = {}
        self._changed_flags: set[str] = set()
        """Those that a resumed run would not find as they were at first."""
        self.windows, self._window_start, self._window_step = 0, 0, -1
        self._validating = self._is_closed = False
        self._step_hook = None
        if not self._module.automatic_optimization:  # global_step misses steps on bare optimizers
            self._step_hook = register_optimizer_step_post_hook(lambda *_: setattr(self, "_window_step", -1))
        self.start_epoch()
        events.validation.before(Order.RESUME, self._start_validation)
        events.validation.after(Order.RESUME, self._end_validation)
        events.epoch_batches.after(Order.RESUME, self._end_batches)

    def close(self) -> None:
        """Let go of the live state, which cannot be pickled."""
        if self._step_hook is not None:
            self._step_hook.remove()
        self._last_hooks, self._last_history = self.hooks(), self._state.history
        del self._hooks, self._state, self._epoch_totals
        self._is_closed, self._step_hook, self._before_validation = True, None, None
        if not self.in_window:
            self._buffers = None

    # Following the loop

    def start_epoch(self) -> None:
        self.end_window()
        self.is_cut_short = self.has_ended = False
        self.schedule: Schedule | None = None
        self._closing: Values | None = None
        self._modes.take()

    def look_again(self) -> None:
        """Start hooks may have changed the layers."""
        self._buffers, self._modes = None, TrainingModes(self._module)
        self._epoch_totals.look_again()

    def start_window(self) -> None:
        self._buffers = self._buffers or BufferCopies(self._module)
        self._buffers.take()
        self.windows, self._window_start = self.windows + 1, names.batches_begun(self._trainer)
        self._hold(afresh=self.windows == 2)  # the first step may have made a generator
        self.in_window, self._window_step = True, self._trainer.global_step

    @property
    def window_buffers(self) -> BufferCopies | None:
        return self._buffers

    def has_stepped(self) -> bool:
        return self._window_step != self._trainer.global_step

    def end_window(self) -> None:
        self.in_window = False
        self._totals: Totals | None = None
        self._values: Values | None = None
        self._validations: dict[int, dict[str, Any]] = {}

    def _start_validation(self) -> None:
        if self._trainer.sanity_checking:
            return
        self._hold(afresh=True)
        if self.in_window:
            self._before_validation = BufferCopies(self._module)
            self._before_validation.take()
        self._validating = True

    def _end_validation(self) -> None:
        if self._trainer.sanity_checking:
            return
        if self.in_window:
            self._validations |= self._left_by_validation()
        else:
            self.end_window()
        self._validating, self._before_validation = False, None

    def _left_by_validation(self) -> dict[int, dict[str, Any]]:
        assert self._before_validation is not None
        buffers = {key: self._module.get_buffer(key).to("cpu", copy=True) for key in self._before_validation.changed()}
        return {names.batches_begun(self._trainer): {"values": self._state.values(), "buffers": buffers}}

    def _end_batches(self) -> None:
        self._epoch_totals.flush()
        if not names.epoch_is_whole(self._trainer):  # the end hooks clear the totals, and may step schedulers
            self._hold(afresh=True)
            self.is_cut_short, self.schedule = True, schedule_of(self._trainer)

    def end_training(self) -> None:
        self._hold(afresh=True)
        self._closing = self._state.values(afresh=True) if self.is_cut_short else None
        self.has_ended = True

    def _hold(self, afresh: bool) -> None:
        if self._values is None:
            self._totals, self._values = self._epoch_totals.read(), self._state.values(afresh)
            self._modes.take()

    def note_flags(self) -> None:
        """Call this before the first hook that may change them, and again before the first epoch."""
        now = read_flags(self._module)
        self._first_flags = self._first_flags or now
        self._changed_flags |= {key for key, value in now.items() if value != self._first_flags.get(key, value)}
        self._modes.take()

    def take_over(self, flags: dict[str, bool], validations: dict[int, dict[str, Any]]) -> None:
        """From the earlier run."""
        self.note_flags()
        set_flags(self._module, flags)
        self._changed_flags |= flags.keys()
        self._validations = dict(validations)

    # For a checkpoint

    def hooks(self) -> dict[str, Any]:
        if self._is_closed:
            return self._last_hooks
        event, owed = self._hooks.owed()
        batches: Any = self._trainer.fit_loop.epoch_loop.batch_progress.current
        start = self._window_start
        ahead = [batches.completed - start, batches.processed - start] if self.in_window else [0, 0]
        return {"event": event, "owed": owed, "ahead": ahead}

    def _validation_is_over(self) -> bool:
        return self._validating and self.hooks()["event"] == VALIDATION_END

    def _is_live(self) -> bool:
        return self._values is None or (self._validation_is_over() and not self.in_window)

    def totals(self) -> Totals:
        return self._epoch_totals.read() if not self._is_closed and self._is_live() else self._totals or {}

    def user_state(self) -> dict[str, Any]:
        values, closing, validations, streams = self._values or {}, self._closing, self._validations, {}
        if not self._is_closed and not self.has_ended:
            now = self._state.values(afresh=True)
            values = now if self._is_live() else values
            closing = now if self.is_cut_short else None
            if self._validation_is_over() and self.in_window:
                validations = validations | self._left_by_validation()
            if self.hooks()["owed"]:
                streams = ValueReader(global_generators()).read()
        return {
            "values": values,
            "closing": closing,
            "validations": validations,
            "globals": streams,
            "history": self._last_history if self._is_closed else self._state.history,
            "outputs": small_part(self._hooks.outputs) if streams else None,
        }

    def buffers(self) -> dict[str, Tensor]:
        return self._buffers.changed() if self._buffers and self.in_window else {}

    def flags(self) -> dict[str, bool]:
        now, modes = read_flags(self._module), self._modes.taken()
        if self._is_closed or self._values is not None or self._hooks.in_user_hook:
            now |= modes
        toggled = self.in_window and not self._module.automatic_optimization  # toggle_optimizer freezes for a moment
        return {
            key: value
            for key, value in now.items()
            if (key in self._changed_flags or value != self._first_flags.get(key, value))
            and (value or not toggled or key in modes)
        }
