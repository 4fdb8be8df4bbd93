"""After a failure, the ranks that are left write a checkpoint of the last finished step: exactly, or not at all."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.checkpoints.sharing import describe
from lightning_coll.engines.parallel.replicas import shared_parameters, to_host
from lightning_coll.engines.parallel.sharded_state import is_sharded
from lightning_coll.engines.resume.packing import Packed, pack, table
from lightning_coll.engines.resume.rescue_plan import Offer, Plan, Refusal, choose
from lightning_coll.engines.resume.rollback import Irreversible, as_numbers, word_sums
from lightning_coll.engines.resume.stand_ins import Leaves, name_of, portable, unflatten
from lightning_coll.engines.watchdog import long_work
from lightning_coll.engines.watchdog.heartbeat import name_ranks
from lightning_coll.engines.watchdog.peers import PeerGroup, current_peers
from lightning_coll.engines.watchdog.survivors import Meeting, Standby
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall
from lightning_coll.errors import CollError
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.checkpoints.adapter import CheckpointAdapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.parallel.adapter import ParallelAdapter
from lightning_coll.strategy.patches import Patches
from lightning_coll.strategy.preemption.adapter import PreemptionAdapter
from lightning_coll.strategy.resume import rescue_world
from lightning_coll.strategy.resume.adapter import ResumeAdapter
from lightning_coll.strategy.resume.holders import Holders
from lightning_coll.strategy.resume.safe_points import Point, SafePoints, State
from lightning_coll.strategy.resume.user_hooks import BATCH_END
from lightning_coll.strategy.watchdog.loops import before_launcher_kills
from lightning_coll.strategy.watchdog.recovery import Recovery

log = get_logger(__name__)

T = TypeVar("T")

GRACE_S = 28.0
"""Just short of the time from SIGTERM to SIGKILL under torchrun, spawn and, by default, Slurm."""
_THREAD = "lightning-coll-rescue"
_FALLBACK = 'ckpt_path="last" goes back to the newest earlier checkpoint, if there is one.'

Row = tuple[Packed | None, Leaves, dict[str, Any]]
"""One rank's totals, its own state, and what hooks that are owed will need."""


class Rescue(Adapter):
    """It does nothing unless a ``RankZeroCheckpoint`` asks for it. No error of its own leaves it."""

    def __init__(
        self,
        context: RunContext,
        resume: ResumeAdapter,
        parallel: ParallelAdapter,
        checkpoints: CheckpointAdapter,
        preemption: PreemptionAdapter,
        recovery: Recovery,
    ) -> None:
        super().__init__(context)
        self._resume, self._parallel, self._checkpoints = resume, parallel, checkpoints
        self._preemption, self._recovery = preemption, recovery
        self._points: SafePoints | None = None
        self._standby: Standby | None = None
        self._progress: tuple[threading.Event, ...] = ()
        """Whether the rescue has begun, and whether the run is over."""

    @override
    def after_setup(self) -> None:
        self._saver: Any = self._preemption.saver() if self.trainer.state.fn == TrainerFn.FITTING else None
        if getattr(self._saver, "rescue_timeout_s", None):
            local_sgd = self._parallel.core.local_sgd
            holders = Holders(self.context, [vars(local_sgd)] if local_sgd else [])
            self._points = SafePoints(self.context, self._resume, holders, self._arm)

    def _arm(self) -> None:
        if self.context.world_size > 1:
            self._standby = Standby()
            self._checkpoints.share_run()
            self._progress = began, ended = threading.Event(), threading.Event()
            wait = partial(_wait_for_rescue, began, ended, self._saver.rescue_timeout_s)
            before_launcher_kills(self.context.patches, wait)
        self._sound: list[Point | None] = []
        """Once the device is stuck: the point before which it had done all its work."""
        self._recovery.rescuer = self

    @override
    def teardown(self) -> None:
        if self._points is not None:
            self._points.close()
        self._points = self._standby = self._saver = self._recovery.rescuer = None
        for event in self._progress:
            event.set()
        self._sound, self._progress = [], ()

    # What `Recovery` calls

    def on_stuck_device(self) -> None:
        """Before the abort, after which the kernels that were waiting run on whatever they find."""
        if (points := self._points) is not None and not self._sound:
            point = points.point
            self._sound = [point if points.is_on_device() and points.point is point else None]

    def on_own_failure(self) -> None:
        """An abort would spoil the weights that are still on their way."""
        if self.options.overlap_param_gather and self._points and self._points.point:
            BackgroundCall(self._parallel.finish_weights).finished(TIMING.linger_s)

    def run(self) -> None:
        limit_s = self._saver.rescue_timeout_s
        self._deadline, self._began_ns = time.monotonic() + limit_s, time.time_ns()
        self._thread: threading.Thread | None = None
        self._is_written = self._has_warned = False
        for event in self._progress[:1]:
            event.set()
        self._recovery.patches.wrap(self._checkpoints, "save", self._write)
        try:
            with long_work.allowance(limit_s), ExitStack() as undo:
                undo.callback(setattr, self._recovery, "acts_alone", None)
                undo.callback(setattr, self.context, "in_exception_hooks", self.context.in_exception_hooks)
                self._recovery.acts_alone, self.context.in_exception_hooks = True, False
                self._rescue(current_peers() if self.context.world_size > 1 else None, undo)
        except Exception as error:
            self._refuse(error)
        if self._is_written:
            self.context.events.save_last.skip()  # save_on_exception would replace it

    # The steps

    def _rescue(self, peers: PeerGroup | None, undo: ExitStack) -> None:
        assert self._points is not None
        offer, state = self._offer(undo)
        if peers is None or self._standby is None:
            decision = self._decide({0: offer}) if self.context.world_size == 1 else None
            self._checkpoints.settle()
            self._is_written = decision is not None and self._save(*decision, state, undo)
            return
        meeting, rank = Meeting(peers, self._standby), peers.rank
        undo.callback(_leave, meeting)
        meeting.put(f"offer/{rank}", offer)
        meeting.call_roll()
        first = meeting.present[0]
        if rank == first:
            offers = {one: meeting.get(f"offer/{one}", one, self._deadline) for one in meeting.present}
            decision = self._decide(offers)
            meeting.put("rows", decision and decision[1])
            meeting.put("plan", decision and decision[0])
        if plan := meeting.get("plan", first, self._deadline):
            self._follow(plan, meeting, state, undo)

    def _follow(self, plan: Plan, meeting: Meeting, state: State | None, undo: ExitStack) -> None:
        rank = self.context.rank
        self._in_time(self._checkpoints.settle)  # or an older file could land after ours, and pass for the newest
        self._began_ns = time.time_ns()
        if rank == 0:
            meeting.put("settled", True)
        if plan.together or rank == plan.writer:
            rows = meeting.get("rows", meeting.present[0], self._deadline) if rank == plan.writer else []
            if 0 in meeting.present:
                meeting.get("settled", 0, self._deadline)
            self._is_written = self._save(plan, rows, state, undo)
        with suppress(Exception):  # launchers kill all ranks when the first exits, so all wait
            if rank == plan.writer:
                meeting.put("written", self._is_written)
            self._is_written = bool(meeting.get("written", plan.writer, self._deadline))

    def _offer(self, undo: ExitStack) -> tuple[Offer, State | None]:
        points, shards = self._points, self._shards()
        assert points is not None
        if points.point is None:
            problem = "stopped inside the update of the weights"
        elif self._sound and self._sound[0] is not points.point:
            problem = "has an update or a hook on its device that was waiting for the lost rank"
        elif self.options.compression == "powersgd" and points.point.state is None and points.point.buffers:
            problem = "may have changed PowerSGD's error in the failed step"
        elif self.options.outer_delay:
            problem = "may have lost the average that outer_delay keeps on its way"
        else:
            try:
                return self._in_time(partial(self._go_back, points, shards, undo))
            except Irreversible as error:
                problem = f"cannot go back to the last step, for want of a copy of {error}"
            except Exception as error:
                problem = f"cannot read its state ({describe(error)})"
        return Offer(problem=problem, moment=points.moment, shards=shards), None

    def _go_back(self, points: SafePoints, shards: str, undo: ExitStack) -> tuple[Offer, State]:
        self._parallel.finish_weights()
        state, for_hooks = undo.enter_context(points.gone_back())
        trainer, is_alike = self.trainer, self.options.grad_sync != "local_sgd" and not points.holders.is_swapped
        monitors = {config.monitor for config in trainer.lr_scheduler_configs}
        monitors |= {stopper.monitor for stopper in trainer.early_stopping_callbacks}
        arguments = [total["arguments"] for total in state.totals.values() if "arguments" in total]
        logged, hooks = [one["name"] for one in arguments], {one["fx"] for one in arguments}
        return Offer(
            moment=points.moment,
            step=trainer.global_step,
            owed=len(points.owed),
            weights=as_numbers(word_sums(shared_parameters(self.context.module))) if is_alike else None,
            own=portable(state.own),
            totals=pack(state.totals) if state.totals else None,
            steering=[name for name in logged if monitors & {name, f"{name}_epoch"}],
            shards=shards,
            must_be_level=self.options.grad_sync == "local_sgd" or self._has_own_buffers() or BATCH_END in hooks,
            lacks=name_of(points.first_rank_only.found or ()),
            for_hooks=to_host(for_hooks),
        ), state

    def _shards(self) -> str:
        """The state of which each rank holds a part that no other has."""
        options, callbacks = self.options, self.trainer.callbacks  # type: ignore[attr-defined]
        masters = getattr(self._parallel.core, "masters", None)
        kinds = {
            "the optimizer's state": any(map(is_sharded, self.context.optimizers)),
            "the master weights": masters is not None and bool(masters.cuts),
            "the moving average": any(getattr(callback, "holds_shards", False) for callback in callbacks),
            "PowerSGD's error": options.compression == "powersgd",
            "local SGD's replicas": options.grad_sync == "local_sgd",
            "the buffers": self._has_own_buffers(),
        }
        return " and ".join(kind for kind, is_held in kinds.items() if is_held and self.context.world_size > 1)

    def _has_own_buffers(self) -> bool:
        return self.options.for_core().has_own_buffers and any(True for _ in self.context.module.buffers())

    def _decide(self, offers: dict[int, Offer]) -> tuple[Plan, list[Row]] | None:
        assert self._points is not None
        if not any(offer.moment.updates for offer in offers.values()):
            return None
        try:
            plan, ranks = choose(offers, self.context.world_size, self._points.stand_ins)
        except Refusal as refusal:
            self._refuse(refusal)
            return None
        chosen, rows = offers[plan.writer], []
        for rank, leaves in enumerate(ranks):
            offer = offers.get(rank, chosen)
            totals = offer.totals if chosen.totals and rank not in plan.short else None
            rows.append((totals, leaves, chosen.for_hooks and (offer.for_hooks or chosen.for_hooks)))
        return (plan, rows) if chosen.moment.updates else None

    def _save(self, plan: Plan, rows: list[Row], state: State | None, undo: ExitStack) -> bool:
        rank, is_writer, patches = self.context.rank, self.context.rank == plan.writer, Patches()
        assert state is not None
        if is_writer:
            log.warning("Rank %d is writing a rescue checkpoint of step %d.", rank, plan.step)
        try:
            with ExitStack() as inner:
                inner.callback(patches.undo)
                patches.set(self._resume, "rescued", self._resume.joined(state.shared, *self._tables(rows, plan)))
                self._choose_world(plan, patches, inner)
                path = self._in_time(partial(self._saver.save_rescue, self.trainer), is_writer)
        except Exception as error:
            if is_writer or not isinstance(error, RuntimeError | TimeoutError):  # else it follows from another's
                self._refuse(error)
            return False
        if is_writer and path is not None:
            self._report(plan, path)
        return path is not None

    def _tables(self, rows: list[Row], plan: Plan) -> tuple[dict[str, Any], list[Any]]:
        held, items = [], []
        for _, leaves, for_hooks in rows:
            own = unflatten(leaves, self.context.device)
            blank: dict[str, Any] = {"closing": None, "validations": {}, "globals": {}, "outputs": None}
            held.append(pack({"values": own["values"], "history": own["history"], **blank, **for_hooks}))
            by_loader = {name: [entry[i] for i in range(len(entry))] for name, entry in own["by loader"].items()}
            items.append(own["data"] | by_loader)
        totals = table([totals or pack({}) for totals, _, _ in rows])
        return {"totals": totals, "held": table(held), "short": plan.short}, items

    def _choose_world(self, plan: Plan, patches: Patches, undo: ExitStack) -> None:
        trainer = self.trainer
        rescue_world.leave_logged_values(trainer, patches)
        if not plan.together:
            return rescue_world.act_as_rank_zero(trainer, patches)
        patches.set(self._recovery, "acts_alone", False)
        if self.context.world_size > 1:
            rescue_world.use_spare_world(self._in_time(groups.open_spare), undo)
        if not plan.is_level:
            rescue_world.keep_hooks_apart([*self._resume.hooks.owners.values(), trainer.datamodule], patches)  # type: ignore[attr-defined]

    def _write(self, save: Callable[..., None], checkpoint: dict[str, Any], *args: Any) -> None:
        """Around every save that is left of this run."""
        if threading.current_thread().name == _THREAD:
            if threading.current_thread() is not self._thread:
                raise Refusal("it is too late")
            if checkpoint[STATE_KEY].get("partial"):
                raise Refusal("the shards of the moving average do not belong together")
        elif self._is_written and (self.context.in_exception_hooks or self.context.cut_off):
            checkpoint[STATE_KEY]["saved_at"] = self._began_ns  # so that a resume prefers the exact file
        save(checkpoint, *args)

    def _in_time(self, work: Callable[[], T], speaks: bool = False) -> T:
        """On a thread that can be abandoned: a hook may wait for a lost rank, and a file system for ever."""

        def on_thread() -> T:
            self._thread = threading.current_thread()
            self._thread.name = _THREAD
            if (device := self.context.device).type != "cpu":
                torch.get_device_module(device).set_device(device)
            return work()

        call = BackgroundCall(on_thread)
        while not call.finished(TIMING.beat_s):
            since_s = self._preemption.seconds_since(signal.SIGTERM)
            if speaks and since_s > GRACE_S and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "The rescue checkpoint is not finished %.0f s after SIGTERM, and launchers kill at 30 s. If they "
                    "do, %s",
                    since_s,
                    _FALLBACK,
                )
            if time.monotonic() > self._deadline:
                self._thread = None
                raise TimeoutError(f"it was not finished within rescue_timeout_s={self._saver.rescue_timeout_s:g}")
        if call.error is not None:
            raise call.error
        return call.result  # type: ignore[return-value]

    # Messages

    def _report(self, plan: Plan, path: str) -> None:
        text = f"Rank {plan.writer} has saved step {plan.step}, the last that was finished, as {path}."
        if plan.short:
            text += f" The totals that this epoch logs will lack the share of {name_ranks(plan.short)} so far."
        if 0 not in groups.host:
            text += " Rank 0 was on another host: if that does not share the folder, copy the file there."
        log.warning("%s", text)

    def _refuse(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, Refusal | TimeoutError) else describe(error)
        log.warning("No rescue checkpoint is written: %s. %s", cause.rstrip("."), _FALLBACK)


def _wait_for_rescue(began: threading.Event, ended: threading.Event, limit_s: float) -> None:
    """Lightning's launcher sends SIGKILL within 5 s of a rank's death, and there may be no watchdog to hold it."""
    if began.wait(TIMING.linger_s + TIMING.settle_s):
        ended.wait(limit_s)


def _leave(meeting: Meeting) -> None:
    with suppress(CollError):
        meeting.leave()
