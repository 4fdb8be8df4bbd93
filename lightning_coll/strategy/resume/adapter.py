"""The position in the run: saved with each checkpoint and restored exactly."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from typing_extensions import override

from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.resume import data_position
from lightning_coll.engines.resume.module_state import set_buffers, set_flags, without_modes
from lightning_coll.engines.resume.packing import collect, pack, row, table
from lightning_coll.engines.resume.position import AFTER, WITHIN, Position
from lightning_coll.engines.watchdog.heartbeat import name_ranks
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.data.adapter import DataAdapter
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.parallel.adapter import ParallelAdapter
from lightning_coll.strategy.resume import early_stop
from lightning_coll.strategy.resume.epoch_totals import EpochTotals, Totals, for_saving
from lightning_coll.strategy.resume.last_gradients import gradients_to_save, set_gradients
from lightning_coll.strategy.resume.loop_position import PositionTracker
from lightning_coll.strategy.resume.old_records import Record, guessed, up_to_date
from lightning_coll.strategy.resume.replay import Replay
from lightning_coll.strategy.resume.schedule import if_changed, set_schedule
from lightning_coll.strategy.resume.snapshot import Snapshot
from lightning_coll.strategy.resume.user_hooks import EPOCH_END, EPOCH_START, UserHooks
from lightning_coll.strategy.resume.user_state import UserState
from lightning_coll.strategy.user_code import callbacks_of

log = get_logger(__name__)

_NAME = "resume"
_ROOM_FOR_METRICS = 2**28
"""Bytes for the states of torchmetrics objects, over all ranks."""


class ResumeAdapter(Adapter):
    """Saves the last point without pending gradients. A run that resumes trains any batches after it again."""

    def __init__(self, context: RunContext, data: DataAdapter, parallel: ParallelAdapter) -> None:
        super().__init__(context)
        self._data, self._parallel = data, parallel
        self._loaded: Record | None = None
        """The saved record, from loading until the first epoch starts."""
        self._replay: Replay | None = None
        """From loading until the run is past the moment of the save."""
        self.rescued: Record | None = None
        """The record to save, while a rescue checkpoint is being written."""
        self._has_position = self._fitting = self._is_over = self._has_warned = False

    @override
    def after_process_group(self) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            return
        events = self.context.events
        self._loaded = self._replay = None
        self._has_begun = self._resumes_other_process = self._loop_was_skipped = False
        self._limits = early_stop.limits_of(self.trainer)
        events.load_fit_state.around(Order.RESUME, self._load)
        events.fit.around(Order.RESUME, self._run)
        events.fit_reset.around(Order.RESUME, self._reset)
        events.set_up_training_data.around(Order.RESUME, self._set_up_data)
        events.epoch_start_hooks.around(Order.RESUME, self._start_epoch)
        events.batch_end.before(Order.RESUME, lambda: self._replay.after_batch() if self._replay else None)
        events.epoch_end_hooks.around(Order.RESUME, self._end_epoch)
        events.logging_epoch_end.before(Order.RESUME, self._end_restart)
        events.train_end_hooks.around(Order.RESUME, self._end_training)
        self._totals, self.hooks = EpochTotals(events), UserHooks(events)
        self.state = UserState(self.context, self.hooks, self._parallel, self._data.streams.begin)
        self.snapshot = Snapshot(events, self.hooks, self.state, self._totals)
        self.position = PositionTracker(events, self.snapshot, self._on_move)
        self._has_position = self._fitting = True

    @override
    def before_setup(self) -> None:
        if self._fitting:
            self.state.after_loading()

    @override
    def after_setup(self) -> None:
        if self._fitting:
            self.snapshot.note_flags()

    @override
    def teardown(self) -> None:
        if self._fitting:
            self._fitting, self._replay = False, None
            self.snapshot.close()
            del self.hooks, self.state, self._totals

    # Following the loop

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        trainer = self.trainer
        is_due = names.combined_loader(trainer.fit_loop) is None or names.must_reload(trainer)
        if is_due and names.reload_period(trainer):
            if self._loaded is not None and self._replay is not None:
                return self._replay.make_loaders(set_up)
            self.state.note_reload(names.data_epoch(trainer))
        return set_up()

    def _start_epoch(self, hooks: Callable[[], None]) -> None:
        restarting = names.restarting(self.trainer)
        names.restarting.set(self.trainer, False)  # as start hooks found it in the run that never stopped
        if self._loaded is None:
            self.position.start_epoch()
        else:
            self._go_to_first_epoch(self._loaded)
        self.trainer.fit_loop.setup_data()  # as ``hooks`` would first, but a reload is not the hooks' doing
        if not self._has_begun:
            self.snapshot.note_flags()
        self._has_begun = True
        if self.position.at.stage == WITHIN:  # the epoch was under way, and Lightning leaves them out
            names.restarting.set(self.trainer, restarting)
            hooks()
        else:
            self.snapshot.start_epoch()
            with self.state.watching(self.position.at.epoch), self._rest_of(EPOCH_START):
                hooks()
            self._replay = None
        self.snapshot.look_again()
        self.position.move(stage=WITHIN)
        if self._loaded is not None:  # a hook has run the learning-rate finder, which ends by loading a checkpoint
            self._go_to_first_epoch(self._loaded)

    def _on_move(self) -> None:
        at = self.position.at
        if self.snapshot.in_window and at.unfinished:
            self._replay = None
        if at.has_batches_left:
            self._data.iterator.forget_before(at.taken)

    def _end_epoch(self, hooks: Callable[[], None]) -> None:
        with self._forgiving(EPOCH_END), self._rest_of(EPOCH_END):
            hooks()
        self._replay = None

    def _end_restart(self) -> None:
        """The epoch's end hooks are over. A loop that is restarting would now leave out the plateau schedulers."""
        if self.trainer.training:
            names.restarting.set(self.trainer, False)

    def _end_training(self, hooks: Callable[[], None]) -> None:
        self.snapshot.end_training()
        with self._forgiving("on_train_end"):
            hooks()

    def _rest_of(self, event: str) -> AbstractContextManager[None]:
        return nullcontext() if self._replay is None else self._replay.rest_of(event)

    def _forgiving(self, event: str) -> AbstractContextManager[None]:
        """Around hooks that may sum up batches, if this process has seen none."""
        is_fresh = self._resumes_other_process and not self.snapshot.windows
        return self.hooks.forgiving(event) if is_fresh else nullcontext()

    # Saving

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._has_position or "lr_schedulers" not in checkpoint:  # it holds weights only
            return
        if self.rescued is not None:
            checkpoint[STATE_KEY][_NAME] = self.rescued
        elif self._loaded is None:
            checkpoint[STATE_KEY][_NAME] = self._record(self.position.at)
        else:
            ended = self.snapshot.has_ended or self._loaded["ended"]
            checkpoint[STATE_KEY][_NAME] = {**self._loaded, "position": asdict(self.position.at), "ended": ended}

    def _record(self, at: Position) -> Record:
        context, trainer, alone = self.context, self.trainer, self.context.cut_off
        control = None if alone else context.control
        if at.stage == AFTER and at.last and self.snapshot.hooks()["owed"]:
            at = replace(at, stage=WITHIN)
        if trainer.training and not alone:
            trainer.callback_metrics  # noqa: B018  it brings them up to date, which may take a collective
        interrupted = control is not None and bool(control.agreed_stop)
        shared = self.shared_state(at, interrupted, with_gradients=self._fitting and not alone)
        shared["interrupted"] |= context.failing
        held, common, own = self.own_state(at)
        if self.options.grad_sync == "local_sgd" or self.options.for_core().has_own_buffers:
            own["buffers"] = shared["buffers"]  # otherwise rank 0's are everyone's
        return self.joined(shared | common, *collect({"totals": self.totals(at), "held": held}, own, control))

    def shared_state(self, at: Position, interrupted: bool, with_gradients: bool) -> Record:
        """The entries that one rank gives for all."""
        trainer, snapshot, hooks = self.trainer, self.snapshot, self.snapshot.hooks()
        return {
            **self._data.state_dict(),
            "position": asdict(at),
            "world": self.context.world_size,
            "buffers": snapshot.buffers(),
            "gradients": gradients_to_save(trainer, at) if with_gradients else {},
            "switches": snapshot.flags(),
            "schedule": if_changed(trainer, snapshot.schedule),
            "metrics": {name: one for name, one in names.callback_metrics(trainer).items() if isinstance(one, Tensor)},
            "hooks": hooks,
            "stop": {"asked": early_stop.must_outlast(trainer, interrupted), "limits": self._limits},
            "interrupted": interrupted,
            "closed": snapshot.is_cut_short and hooks["event"] != EPOCH_END,
            "ended": snapshot.has_ended,
        }

    def own_state(self, at: Position) -> tuple[Record, Record, Record]:
        """What this rank's user objects hold, and the data's entries for all ranks and for this one."""
        return self.snapshot.user_state(), *data_position.entries(self._data.batches, at)

    def totals(self, at: Position) -> Totals:
        room = _ROOM_FOR_METRICS // self.context.world_size
        totals, left_out = for_saving(self.snapshot.totals() if at.stage == WITHIN else {}, room)
        if left_out and not self._has_warned and self.context.rank == 0:
            self._has_warned = True
            log.warning(
                "The state of %s is too large for a checkpoint. After a resume, its value for that epoch covers the "
                "resumed part only. A metric that keeps every prediction often has a `thresholds` argument against it.",
                ", ".join(left_out),
            )
        return totals

    def joined(self, shared: Record, tables: Record, ranks: list[Record]) -> Record:
        return {**shared, **tables, "ranks": ranks, "metrics": table([pack(shared["metrics"])])}

    # Resuming, in the order of a run

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Anyone may load a checkpoint. It is being resumed only if the loop gets its state, so ours travels in that.
        if self._fitting and (state := checkpoint.get("loops", {}).get("fit_loop")) is not None:
            record = checkpoint.get(STATE_KEY, {}).get(_NAME)
            state[STATE_KEY] = {"record": record, "lr_schedulers": checkpoint.get("lr_schedulers", [])}
            if not self._has_begun:
                self.state.before_loading()

    def _load(self, load: Callable[..., None], state: dict[str, Any], *args: Any) -> None:
        load(state, *args)
        self._loaded = self._replay = None
        if STATE_KEY not in state:
            return
        context, trainer = self.context, self.trainer
        if (record := state[STATE_KEY]["record"]) is None:
            window, seed = trainer.accumulate_grad_batches, self._data.streams.plan.seed
            record = guessed(state, window, context.world_size, seed, seed_is_option=self.options.seed is not None)
        self._loaded = record = up_to_date(record)
        self.position.go_to(Position(**record["position"]))
        self._is_over = False
        self.snapshot.start_epoch()
        set_flags(trainer.lightning_module, without_modes(record["switches"]))
        self._data.load_state_dict(record)
        if not self._has_begun:  # else a tuner goes back to where it began, and the objects are still there
            self._replay = Replay(context, self.hooks, self.state, record, state[STATE_KEY])
            self._resumes_other_process = True

    def _run(self, loop: Callable[[], None]) -> None:
        if self._loaded is not None:
            self._restore(self._loaded)
            self._leave_ended_epoch()
        self._loop_was_skipped, fit = True, self.trainer.fit_loop
        loop()
        has_data = fit.max_batches != 0 and names.combined_loader(fit) is not None
        if self._loaded is not None and self._loop_was_skipped and has_data:
            self._end_skipped_loop(self._loaded)

    def _restore(self, record: Record) -> None:
        at, trainer, context, stop = self.position.at, self.trainer, self.context, record["stop"]
        if self._replay and stop and early_stop.still_stands(trainer, stop["asked"], stop["limits"], self._limits):
            self._replay.ask_to_stop()
            if context.rank == 0:
                log.warning("The run had been asked to stop early. To go on, raise patience, max_epochs or max_steps.")
        self._is_over = (
            trainer.global_step == trainer.max_steps
            or (at.stage != WITHIN and at.epoch + (at.stage == AFTER) == trainer.max_epochs)
            or (trainer.should_stop and names.may_stop_early(trainer))
        )
        if record["schedule"] and not self._is_over:
            set_schedule(trainer, record["schedule"])
        if not (self._is_over and record["closed"]):
            own: Record = record["ranks"][context.rank] if len(record["ranks"]) == context.world_size else {}
            set_buffers(trainer.lightning_module, (own if "buffers" in own else record)["buffers"])
        for name, value in row(record["metrics"], 0, context.device).items():
            names.callback_metrics(trainer)[name] = value.to(context.device)
        for saver in callbacks_of(trainer, ModelCheckpoint):
            if names.every_n_train_steps(saver):
                names.last_saved_step.set(saver, trainer.global_step)  # else the next batch saves it again

    def _leave_ended_epoch(self) -> None:
        at, fit = self.position.at, self.trainer.fit_loop
        if at.stage == AFTER:
            if at.last:  # Lightning steps plateau schedulers after the hook in which checkpoints are saved
                fit.epoch_progress.current.completed -= 1
                fit.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self.position.go_to(at.next_epoch())

    def _reset(self, reset: Callable[[], None]) -> None:
        self._loop_was_skipped, trainer = False, self.trainer
        restarting = trainer.fit_loop.restarting
        if self._loaded is not None:
            names.set_restarting(trainer.fit_loop, False)
            names.loaded_from_state.set(trainer, False)
        reset()
        names.restarting.set(trainer, restarting)  # for hooks to read; the loops within must not act on it
        if self._loaded is not None and self.position.at.stage == WITHIN:
            names.restart_stage.set(trainer, RestartStage.RESTARTED_MID_EPOCH)  # leaves out the epoch's start hooks

    def _restore_user_objects(self, record: Record) -> None:
        if self._replay is not None:
            self.snapshot.take_over(record["switches"], self._replay.validations)
            self._replay.restore(self.position.at, self._is_over)

    def _go_to_first_epoch(self, record: Record) -> None:
        """The loaders exist, and the start hooks of training have run."""
        self._restore_user_objects(record)
        self._loaded, at, context, data = None, self.position.at, self.context, self._data
        set_gradients(self._parallel, record.get("gradients", {}))
        if at.stage == WITHIN:
            saved, world = record["totals"], context.world_size
            totals = [row(saved, rank, context.device) for rank in range(context.rank, len(saved["rows"]), world)]
            if record.get("short") and context.rank == 0:
                lost = name_ranks(record["short"])
                log.warning("The totals of epoch %d lack what %s had added up before a failure.", at.epoch, lost)
            self._totals.resume(totals, len(saved["rows"]) == record["world"] == world)
        same_loaders = not names.reload_period(self.trainer) or data.loaders_epoch == record["loaders_epoch"]
        at = data_position.seek(data.iterator, at, record, self.trainer.accumulate_grad_batches, same_loaders)
        self.position.go_to(at)
        self.position.mid_epoch, data.epoch_is_over = at.stage == WITHIN, at.stage == WITHIN and at.last
        if self._replay is not None:
            self._replay.done = at.done

    def _end_skipped_loop(self, record: Record) -> None:
        """Lightning skips the whole loop once no step is left, and with it the last validation and all end hooks."""
        if self._replay is None or not self._is_over or record["ended"]:
            return self._count_closed_epoch(record)
        fit, is_open = self.trainer.fit_loop, self.position.at.stage == WITHIN and not record["closed"]
        # Otherwise that run has all but surely finished. A second report, on no batches, would replace its own.
        hooks = () if is_open or record.get("interrupted") else ("on_train_start", "on_train_end")
        with self.hooks.left_out(*hooks):
            fit.reset()
            fit.on_run_start()
            if is_open:
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
            else:
                self._restore_user_objects(record)
                self._count_closed_epoch(record)
            fit.on_iteration_done()
            for saver in callbacks_of(self.trainer, ModelCheckpoint):  # else the last file gets the weights at the end
                names.last_saved_path.set(saver, names.last_saved_path(saver) or saver.last_model_path)
            fit.on_run_end()

    def _count_closed_epoch(self, record: Record) -> None:
        if self.position.at.stage == WITHIN and record["closed"]:
            self.trainer.fit_loop.epoch_progress.increment_processed()
            self.trainer.fit_loop.epoch_progress.increment_completed()
