"""Follows the fit loop, and keeps what it takes to go back from a failure to the last finished step.

A point is set before user code runs: at the start of a window, of each ``on_train_batch_end``, of a validation and of
an epoch's end. From the optimizer's update until the schedulers have stepped there is none.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_coll.comm.calls import is_lost_peer
from lightning_coll.engines.data.streams import generators_kept, remember_generators
from lightning_coll.engines.resume.hidden_writes import HiddenWrites
from lightning_coll.engines.resume.module_state import BufferCopies
from lightning_coll.engines.resume.position import Position
from lightning_coll.engines.resume.rescue_plan import Moment
from lightning_coll.engines.resume.rollback import Irreversible, Rollback, as_numbers, versions, word_sums
from lightning_coll.engines.resume.saved_values import (
    ValueReader,
    Values,
    are_freshly_seeded,
    global_generators,
    small_part,
)
from lightning_coll.engines.resume.stand_ins import FirstRankOnly, Leaves, StandIns, flatten
from lightning_coll.engines.watchdog.peers import current_peers
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.resume.adapter import ResumeAdapter
from lightning_coll.strategy.resume.holders import Holders
from lightning_coll.strategy.resume.old_records import Record
from lightning_coll.strategy.resume.user_hooks import BATCH_END, MODULE


@dataclass
class State:
    """This rank's part of a checkpoint's record."""

    shared: Record
    totals: dict[str, Any]
    own: Leaves


@dataclass(slots=True)
class Point:
    """With no ``rollback``, no user code has run since, and the live state counts."""

    at: Position | None = None
    rollback: Rollback | None = None
    buffers: BufferCopies | None = None
    versions: list[int] | None = None
    watched: list[Tensor] | None = None
    sums: list[Tensor] | None = None
    """In place of ``versions``, where there is time to read every weight."""
    state: State | None = None
    """Taken beforehand where the loops are about to discard it."""
    values: Values | None = None
    generators: Callable[[], None] | None = None
    should_stop: bool = False
    step: int = 0
    traits: object = None
    place: str | None = None
    """Where `HiddenWrites` looks after ``watched``."""


class SafePoints:
    def __init__(
        self, context: RunContext, resume: ResumeAdapter, holders: Holders, on_first: Callable[[], None]
    ) -> None:
        """``on_first`` is called on all ranks as the first window opens."""
        self._context, self._trainer, self._resume, self._on_first = context, context.trainer, resume, on_first
        self._position, self._snapshot, self._hooks = resume.position, resume.snapshot, resume.hooks
        self._callbacks = context.trainer.callbacks  # type: ignore[attr-defined]
        self.holders, self.stand_ins, self.first_rank_only = holders, StandIns(), FirstRankOnly()
        self._writes = HiddenWrites()
        self.point: Point | None = None
        self.updates = self._passed = self._windows = 0
        self.owed: list[str] = []
        self._outputs: Any = None
        self._deferred: BaseException | None = None
        self._is_closing = self._in_validation = self._is_probing = self._opens_window = False
        self._hooks_draw = False
        """Copying the global generators takes long, so it is done only once hooks have been seen to use them."""
        self._event = device_event(context.device)
        self._step_hook: Any = None
        self._listen()

    def _listen(self) -> None:
        events, hooked = self._context.events, self._hooks.order[BATCH_END]
        events.batch.around(Order.DATA, self._batch)
        events.unscaled_loss.before(Order.WATCHDOG, self._before_backward)
        events.closure_end.after(Order.WATCHDOG, self._begin_update)
        if not self._context.module.automatic_optimization:
            self._step_hook = register_optimizer_step_pre_hook(self._before_bare_step)
        if self._context.world_size > 1:
            events.batch_processed.around(Order.WATCHDOG, self._outlast_lost_peer)
        events.step_schedulers.around(Order.WATCHDOG, self._step_schedulers)
        events.validation.around(Order.WATCHDOG, self._validate)
        events.epoch_end_hooks.around(Order.WATCHDOG, self._end_epoch)
        if hooked:
            events.optimization.around(Order.WATCHDOG, self._keep_outputs)
        for name in hooked:
            if name == MODULE:
                enter = partial(self._enter_hook, name)
                events.around_module_hooks(Order.DATA, f".{BATCH_END}", enter, self._leave_hook)
            else:
                events.patches.wrap(self._hooks.owners[name], BATCH_END, partial(self._call_hook, name))

    def close(self) -> None:
        if self._step_hook is not None:
            self._step_hook.remove()

    # Following the loop

    def _set(self, point: Point) -> None:
        if self._event is not None:
            self._event.record()
        self.point = point

    def _hold(self, at: Position, extra: list[Tensor] | None = None, thorough: bool = False) -> Point:
        trainer, holders = self._trainer, self.holders
        rollback = holders.rollback(thorough)
        watched = [*holders.parameters, *rollback.uncopied, *(extra or ())]
        return Point(
            at, rollback, None, versions(watched), watched, should_stop=trainer.should_stop, step=trainer.global_step
        )

    def _enter(self, point: Point, place: str) -> None:
        self._writes.enter(place, point.watched or (), self._is_probing)
        point.place = place
        self._set(point)

    def _before_backward(self) -> None:
        if self._opens_window:
            self._look()

    def _look(self) -> None:
        if self._is_probing and self.point is not None and self.point.place is not None:
            self._writes.look()

    def _batch(self, advance: Callable[..., None], fetcher: Any) -> None:
        self._opens_window = names.batches_begun(self._trainer) == self._position.at.done
        if self._opens_window:
            self._start_window()
        try:
            advance(fetcher)
        finally:
            self._raise_deferred()

    def _start_window(self) -> None:
        if self._trainer.callbacks is not self._callbacks:  # type: ignore[attr-defined]  # a tuner's trial
            return
        at, count = self._position.at, self._windows + 1
        self._is_probing = not at.done or not count & self._windows  # in each epoch's first, and ever more rarely
        if self._is_probing:
            self.holders.look_again()
            self._writes.settle()
            if self._context.world_size > 1:
                self.stand_ins.compare(self._own_state(at)[1], self._context.control)
                buffers = BufferCopies(self._context.module).sums()
                self.first_rank_only.compare(self.holders.saved_values(), buffers, self._context.control)
            if count == 1:
                self._on_first()
        point = self._hold(at)
        point.buffers, self._windows = self._snapshot.window_buffers, count
        self._enter(point, "the step")
        self.owed, self._outputs = [], None

    def _begin_update(self) -> None:
        self._look()
        self.point = None

    def _before_bare_step(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if len(args) < 2 and kwargs.get("closure") is None:  # a closure comes before the update
            self._begin_update()

    def _keep_outputs(self, optimize: Callable[..., Any], *args: Any) -> Any:
        self._outputs = optimize(*args)
        return self._outputs

    def _outlast_lost_peer(self, reduce_logged_values: Callable[[], None]) -> None:
        """The update is made, and only a few local lines are left before the step is safe."""
        try:
            reduce_logged_values()
        except BaseException as error:
            peers = current_peers()
            if self.point is not None or not (is_lost_peer(error) or (peers and peers.ended)):
                raise
            self._deferred = error
            self._context.events.logging_batch_end.before(Order.WATCHDOG, self._raise_deferred)

    def _raise_deferred(self) -> None:
        if self._deferred is not None:
            error, self._deferred = self._deferred, None
            raise error

    def _step_schedulers(self, step: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        trainer, is_live = self._trainer, self.point is not None and self.point.rollback is None
        if update_plateau_schedulers:
            has_any = is_live and any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
            if has_any:
                self._set(self._hold(self._position.at))
            step(interval, update_plateau_schedulers=True)
            return self._set(Point()) if has_any else None
        step(interval, update_plateau_schedulers=False)
        if interval == "step":
            self._is_closing = not self._snapshot.in_window and trainer.callbacks is self._callbacks  # type: ignore[attr-defined]
        if self._is_closing and (interval == "epoch" or not names.at_last_batch(trainer)):
            self.point, self._is_closing = None, False
            self.updates, self._passed, self.owed = self.updates + 1, 0, self._hooks.order[BATCH_END]
            self._set(Point())

    def _call_hook(self, name: str, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._enter_hook(name)
        hook(*args, **kwargs)
        self._leave_hook()

    def _enter_hook(self, name: str) -> None:
        if self.owed and not hasattr(self._hooks.owners[name], "holds_shards"):  # none is owed in an open window
            point = self._hold(self._position.at, self.holders.buffers)
            if self.holders.has_state(self._hooks.owners[name]):
                point.values = self._resume.state.values()
            point.generators = remember_generators() if self._hooks_draw or self._is_probing else None
            self._enter(point, name)

    def _leave_hook(self) -> None:
        if self.owed:
            self._look()
            self._hooks_draw = self._hooks_draw or (self._is_probing and not are_freshly_seeded())
            self.point, self.owed = None, self.owed[1:]
            self._set(Point())

    def _validate(self, run: Callable[[], Any]) -> Any:
        if self.point is None or self._trainer.sanity_checking:
            return run()
        self._freeze(self._position.at)
        self._in_validation = True
        result = run()
        self._in_validation = False
        if not self._snapshot.in_window:
            self.point, self._passed = None, self._passed + 1
            self._set(Point())
        return result

    def _end_epoch(self, hooks: Callable[[], None]) -> None:
        if self.point is None:
            return hooks()
        is_whole, at = names.epoch_is_whole(self._trainer), self._position.at
        self._freeze(replace(at, unfinished=False) if is_whole else at)
        hooks()
        if is_whole:  # else a resumed run goes on with this epoch, and calls them at its real end
            point = self._frozen(self._position.at)  # if this fails, the point before the hooks still holds
            self.point, self._passed = None, self._passed + 1
            self._set(point)

    def _freeze(self, at: Position) -> None:
        """Before code that may swap the weights unseen, or take the loops elsewhere."""
        point, self.owed = self.point, []
        assert point is not None
        if not self._snapshot.in_window:
            self._set(self._frozen(at))
        elif point.state is None:
            self.point = self._with_sums(replace(point, state=self._state(point))) if self._is_intact(point) else None

    def _is_intact(self, point: Point) -> bool:
        watched = point.watched or ()
        return versions(watched) == point.versions and (point.place is None or self._writes.are_unchanged(watched))

    def _frozen(self, at: Position) -> Point:
        self.holders.look_again()
        point = self._hold(at, thorough=True)
        point.buffers = BufferCopies(self._context.module)
        point.buffers.take()
        point.state = self._state(point)
        return self._with_sums(point)

    def _with_sums(self, point: Point) -> Point:
        point.sums, point.traits = self._sums(point), self.holders.traits()
        return point

    def _sums(self, point: Point) -> list[Tensor]:
        assert point.rollback is not None
        weights = [] if self.holders.is_swapped else self.holders.parameters
        return word_sums([*point.rollback.uncopied, *self.holders.optimizer_state(), *weights])

    def _own_state(self, at: Position, values: Values | None = None) -> tuple[Record, Leaves]:
        held, common, item = self._resume.own_state(at)
        own = {"values": held["values"] if values is None else values, "history": held["history"]}
        by_loader = {name: dict(enumerate(entry)) for name, entry in item.items() if isinstance(entry, list)}
        others = {name: entry for name, entry in item.items() if name not in by_loader and name != "buffers"}
        return common, dict(flatten(own | {"by loader": by_loader, "data": others}))

    def _state(self, point: Point) -> State:
        at = point.at or self._position.at
        hooks = {"event": BATCH_END if self.owed else None, "owed": list(self.owed), "ahead": [0, 0]}
        shared = self._resume.shared_state(at, interrupted=True, with_gradients=True)
        shared |= {"hooks": hooks, "buffers": {}, "schedule": None, "closed": False, "ended": False}
        common, own = self._own_state(at, point.values)
        return State(shared | common, self._resume.totals(at), own)

    # After a failure

    def is_on_device(self) -> bool:
        """Whether the device has done all that came before the present point. Safe on any thread."""
        return self._event is None or self._event.query()

    @property
    def moment(self) -> Moment:
        owners = [self._hooks.owners[name] for name in self.owed]
        late = [owner for owner in owners if self.holders.has_state(owner) and not hasattr(owner, "holds_shards")]
        return Moment(self.updates, -len(late) or self._passed)

    @contextmanager
    def gone_back(self) -> Iterator[tuple[State, dict[str, Any]]]:
        """Within the block all is as at the point. Gives its state, and what the hooks that are owed will need."""
        point, trainer = self.point, self._trainer
        assert point is not None
        if point.at is not None and point.step != trainer.global_step:
            raise Irreversible("the count of steps")
        with ExitStack() as undo:
            if point.sums is not None and self._in_validation:
                self._swap_back(point)
            if point.rollback is not None:
                undo.enter_context(point.rollback.applied())
                undo.callback(setattr, trainer, "should_stop", trainer.should_stop)
                trainer.should_stop = point.should_stop
            if point.buffers is not None:
                undo.enter_context(point.buffers.in_place())
            self._check_unchanged(point)
            state = point.state or self._state(point)
            for_hooks = self._for_owed_hooks(point) if self.owed else {}
            undo.enter_context(self._position.visiting(point.at or self._position.at))
            yield state, for_hooks

    def _check_unchanged(self, point: Point) -> None:
        if point.sums is not None:
            if not self._sums_hold(point) or point.traits != self.holders.traits():
                raise Irreversible("the weights, an optimizer or a callback's large tensors")
        elif point.versions is not None and not self._is_intact(point):
            raise Irreversible("the weights, or a callback's large tensors")
        elif point.values is not None and self.holders.has_uncopied(self._hooks.owners[self.owed[0]]):
            raise Irreversible(f"tensors that {self.owed[0]} keeps")  # moving averages are updated through .data

    def _sums_hold(self, point: Point) -> bool:
        now = as_numbers(self._sums(point))
        then = as_numbers(point.sums or ())
        return now == (then[: len(now)] if self.holders.is_swapped else then)

    def _swap_back(self, point: Point) -> None:
        """Code that validates other weights puts the trained ones back in an end hook. The sums tell if it has."""
        trainer, module = self._trainer, self._context.module
        for owner in self._hooks.owners.values():
            base, args = (LightningModule, ()) if owner is module else (Callback, (trainer, module))
            for start in ("on_validation_epoch_start", "on_validation_start"):
                end = start.replace("start", "end")
                has_both = all(getattr(type(owner), hook) is not getattr(base, hook) for hook in (start, end))
                if has_both and not hasattr(owner, "holds_shards") and not self._sums_hold(point):
                    with torch.no_grad():
                        getattr(owner, end)(*args)

    def _for_owed_hooks(self, point: Point) -> dict[str, Any]:
        outputs = small_part(self._outputs)
        is_whole = not isinstance(self._outputs, dict) or len(outputs) == len(self._outputs)
        for name in self.owed:
            owner = self._hooks.owners[name]
            first = 1 if name == MODULE else 3
            unsaved = [first + 1] if is_whole else [first, first + 1]
            if self.holders.has_state(owner) and _reads_any(getattr(type(owner), BATCH_END), unsaved):
                raise Irreversible(f"the batch, which {name}.{BATCH_END} has yet to see")
        is_unknown = point.rollback is not None and point.generators is None and not are_freshly_seeded()
        if is_unknown and self.moment.passed < 0:
            raise Irreversible(f"the random generators, from which {self.owed[0]}.{BATCH_END} may have drawn")
        with generators_kept():
            if point.generators is not None:
                point.generators()
            return {"globals": ValueReader(global_generators()).read(), "outputs": outputs}


def device_event(device: torch.device) -> Any:
    return None if device.type == "cpu" else torch.get_device_module(device).Event()


def _reads_any(function: Callable[..., Any], positions: list[int]) -> bool:
    """Whether its code uses one of the arguments at these positions."""
    code = inspect.unwrap(function).__code__
    given = {code.co_varnames[min(position, code.co_argcount)] for position in positions}
    used = {*code.co_cellvars}
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            used.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return not given.isdisjoint(used)
