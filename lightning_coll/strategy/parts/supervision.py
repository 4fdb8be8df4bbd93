"""Runs the watchdog, and refuses ranks whose settings differ."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_coll.comm.groups import groups
from lightning_coll.engines.watchdog import long_work
from lightning_coll.engines.watchdog.link import Link, current_link
from lightning_coll.engines.watchdog.processes import EXIT_CODE
from lightning_coll.engines.watchdog.sampler import Position
from lightning_coll.engines.watchdog.settings import optimizer_settings, require_same
from lightning_coll.engines.watchdog.timing import TIMING
from lightning_coll.engines.watchdog.watchdog import Watchdog, announce_long_work
from lightning_coll.errors import ConfigError
from lightning_coll.strategy.internals.supervision import after_loops, batches_done, before_launcher_kills
from lightning_coll.strategy.parts.part import Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

_STOCK_TIMEOUT_S = 1800.0
_PER_HOST_OPTIONS = ("pin_cpus", "num_threads", "start_method")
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


class Supervision(Part):
    """Runs the watchdog, and refuses ranks whose settings differ."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._watchdog: Watchdog | None = None
        self._exception: BaseException | None = None
        self._first_batch: int | None = None

    def group_timeout(self) -> timedelta:
        """The backend's limit while no watchdog runs: as ranks connect, and between runs."""
        return timedelta(seconds=self.options.timeout or max(self.options.hang_timeout_s or 0, _STOCK_TIMEOUT_S))

    def long_work(self, seconds: float) -> AbstractContextManager[None]:
        """Safe in any process, inside a run or not."""
        length: Any = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if isinstance(length, bool) or not isinstance(length, Real) or math.isnan(length) or length < 0:
            raise ConfigError(f"long_work({seconds!r}): expected the longest time the work may take, in seconds.")
        return _long_work(float(length))

    @override
    def before_process_group(self) -> None:
        self.teardown()  # Lightning skips it if an on_exception hook raises
        self._first_batch = None
        if link := current_link():  # an earlier run has connected the ranks, so this one's start can be watched too
            self._start(link)

    @override
    def after_process_group(self) -> None:
        if self.strategy.world_size == 1:
            return
        require_same(self.strategy.control, "settings", self._settings())
        if self.options.hang_timeout_s is not None and current_link() is None:
            self._start(Link(self.strategy.control))

    @override
    def after_setup(self) -> None:
        self._lift_timeouts()
        if self._watchdog is not None:  # or a rank could exit with 0 while another fails or hangs in its last hook
            after_loops(self.trainer, self.strategy.patches, partial(self.strategy.control.vote, "the end of the run"))
        if self.trainer.state.fn != TrainerFn.FITTING:
            self._first_batch = batches_done(self.trainer)[1]
        elif self.strategy.world_size > 1:
            require_same(self.strategy.control, "optimizer settings", optimizer_settings(self.strategy.optimizers))

    @override
    def on_train_start(self) -> None:
        self._first_batch = batches_done(self.trainer)[0]

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._exception = None if self.strategy.preemption.stopping else exception

    @override
    def teardown(self) -> None:
        watchdog, exception, self._watchdog, self._exception = self._watchdog, self._exception, None, None
        if watchdog is None:
            return
        watchdog.stop(exception)
        if self.options.timeout is None and current_link():
            long_work.set_backend_timeouts(self.group_timeout())
        if watchdog.ended_job and isinstance(exception, SystemExit) and not exception.code:
            exception.code = EXIT_CODE

    def _start(self, link: Link) -> None:
        link.runs += 1
        if self.options.hang_timeout_s is None:
            return
        strategy, position = self.strategy, partial(self._position, self.trainer)
        folder, sweeps = strategy.process.run_folder, strategy.hydra_run.runs_a_sweep
        watchdog = Watchdog(link, self.options.hang_timeout_s, position, folder, has_more_jobs=sweeps)
        self._watchdog = watchdog
        self._lift_timeouts()
        before_launcher_kills(self.strategy.patches, lambda: watchdog.wait_for_end(TIMING.linger_s + TIMING.settle_s))

    def _lift_timeouts(self) -> None:
        """Done again after set-up, for the groups that were created in it."""
        if self._watchdog is not None and self.options.timeout is None and groups.find("world"):
            long_work.set_backend_timeouts(None)

    def _settings(self) -> dict[str, object]:
        trainer = self.trainer
        # Sums depend on the number of threads, so invariance needs one count everywhere.
        free = [name for name in _PER_HOST_OPTIONS if not (name == "num_threads" and self.options.invariant)]
        settings = {name: value for name, value in vars(self.options).items() if name not in free}
        settings["ddp_kwargs"] = {k: v for k, v in (self.options.ddp_kwargs or {}).items() if "device" not in k}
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


@contextmanager
def _long_work(seconds: float) -> Iterator[None]:
    try:
        with long_work.allowance(seconds):
            announce_long_work()
            yield
    finally:
        announce_long_work(ending=True)
