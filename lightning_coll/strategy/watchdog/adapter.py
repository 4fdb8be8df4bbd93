"""Starts and stops the watchdog with each run of the Trainer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_coll.comm.calls import is_lost_peer
from lightning_coll.engines.watchdog.diagnosis import END_OF_LOOPS, END_OF_RUN
from lightning_coll.engines.watchdog.peers import PeerGroup, current_peers
from lightning_coll.engines.watchdog.rendezvous import Outcome
from lightning_coll.engines.watchdog.sampler import Position
from lightning_coll.engines.watchdog.settings import optimizer_settings, require_same
from lightning_coll.engines.watchdog.watched_run import WatchedRun
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.patches import Patches
from lightning_coll.strategy.watchdog.loops import batches_done, before_launcher_kills
from lightning_coll.strategy.watchdog.recovery import Recovery

_FIT_SETTINGS = (
    "accumulate_grad_batches",
    "max_steps",
    "min_steps",
    "max_epochs",
    "min_epochs",
    "limit_train_batches",
    "num_sanity_val_steps",
    "val_check_interval",
    "check_val_every_n_epoch",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
)


class WatchdogAdapter(Adapter, WatchedRun):
    """Runs the watchdog, and refuses ranks whose settings differ."""

    def __init__(
        self, context: RunContext, recovery: Recovery, run_folder: Callable[[], Path], runs_a_sweep: Callable[[], bool]
    ) -> None:
        Adapter.__init__(self, context)
        WatchedRun.__init__(self, self.options, run_folder, runs_a_sweep)
        self._recovery = recovery
        self._observer_patches = Patches()
        self._loops_done = self._rescues = False
        self._first_batch: int | None = None

    @property
    def is_active(self) -> bool:
        return self._peers is not None

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The whole of one ``fit``, ``validate``, ``test`` or ``predict``, in a rank's process."""
        self._stop()  # Lightning skips the teardown if an on_exception hook raises
        self._recovery.before_run()
        outer, self._in_run, self._loops_done = self._in_run, True, False
        try:
            try:
                results = function(*args, **kwargs)
            except SystemExit as request:
                if self._loops_done and not request.code:  # a rank that has nothing more to do
                    self._finish()
                raise
            self._finish()
            return results
        except BaseException as exception:
            self._note_failure(exception)
            raise
        finally:
            self._in_run = outer

    @override
    def before_process_group(self) -> None:
        self._first_batch = None
        if peers := current_peers():  # an earlier run has connected the ranks, so this one's start can be watched too
            self._start(peers)

    @override
    def after_process_group(self) -> None:
        if self.context.world_size == 1:
            return
        require_same(self.context.control, "settings", self._settings())
        if current_peers() is None:
            self._start(PeerGroup(self.context.control))

    @override
    def after_setup(self) -> None:
        self._lift_timeouts()
        if self._watchdog is not None:
            self.context.events.all_loops.after(Order.WATCHDOG, self._after_loops)
        if self.trainer.state.fn != TrainerFn.FITTING:
            self._first_batch = batches_done(self.trainer)[1]
        elif self.context.world_size > 1:
            require_same(self.context.control, "optimizer settings", optimizer_settings(self.context.optimizers))

    @override
    def on_train_start(self) -> None:
        self._first_batch = batches_done(self.trainer)[0]

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._exception = None if self.context.stopping else exception

    def after_teardown(self) -> None:
        """This ends a run that has raised. Any other goes on to ``on_fit_end`` and the teardown hooks."""
        if not self._in_run:
            self._stop()

    def _after_loops(self) -> None:
        self._meet(END_OF_LOOPS)  # a failure in on_train_end should find the others' optimizers still in place
        self._loops_done = True

    def _meet(self, place: str) -> None:
        if self._watchdog is not None and self._peers is current_peers():  # a hook may destroy the process group
            self.context.control.all_max(place)

    def _finish(self) -> None:
        self._meet(END_OF_RUN)  # or a rank could exit with 0 while another fails or hangs in its last hook
        self._leave()

    @override
    def _note_failure(self, exception: BaseException) -> None:
        if not (self.context.stopping or isinstance(exception, names.TunerExit)):  # the Tuner ends a good run so
            self.context.in_exception_hooks = True
            self._rescues = not isinstance(exception, KeyboardInterrupt)
            if self._rescues and self._recovery.rescuer and not is_lost_peer(exception):
                self._recovery.rescuer.on_own_failure()
            if self._rescues and self.context.world_size == 1:
                self._recovery.rescue(Outcome.SAME_PLACE)
            super()._note_failure(exception)

    @override
    def _place(self) -> object:
        return self.trainer.global_step, self.trainer.state.stage

    @override
    def _after_rendezvous(self, outcome: Outcome) -> None:
        if self._rescues:
            self._recovery.rescue(outcome)
        self._recovery.after_rendezvous(outcome)

    @override
    def _position_reader(self) -> Callable[[], Position]:
        return partial(self._position, self.trainer)

    @override
    def _hold_launcher(self, action: Callable[[], None]) -> None:
        before_launcher_kills(self._observer_patches, action)

    @override
    def _release_launcher(self) -> None:
        self._observer_patches.undo()

    def _settings(self) -> dict[str, object]:
        trainer = self.trainer
        settings = self.options.common_settings()
        settings["Trainer call"] = trainer.state.fn and trainer.state.fn.value
        if trainer.state.fn == TrainerFn.FITTING:
            # A Trainer that validates by the clock has no val_check_interval.
            settings |= {name: getattr(trainer, name, None) for name in _FIT_SETTINGS}
        return settings

    def _position(self, trainer: Trainer) -> Position:
        trained, evaluated = batches_done(trainer)
        function, stage, first = trainer.state.fn, trainer.state.stage, self._first_batch
        if function != TrainerFn.FITTING:
            step, starting = f"{function and function.value} batch {evaluated - (first or 0)}", first == evaluated
        else:
            step, starting = f"step {trainer.global_step}", first == trained
            if stage is not None and stage.evaluating:
                step += ", validation"
        return Position("set-up" if first is None else step, trained + evaluated, first is None or starting)
