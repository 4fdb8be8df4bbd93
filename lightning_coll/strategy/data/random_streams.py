"""Which random stream each piece of the user's code draws from.

A batch's own work has a stream for each batch. All else may change weights, so it draws alike on ranks seeded alike.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_coll.engines.data.hook_streams import HookStreams, Place
from lightning_coll.engines.data.iterable_seeding import has_persistent_workers, persistent_workers_seeded
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.streams import (
    left_seed,
    move_on,
    peek_seeds,
    remember_generators,
    script_seed,
    seed_all,
    seeds_of_rank,
    slowed_by_seeding,
)
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.data import accumulation
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.user_code import has_user_hook, is_user_code

log = get_logger(__name__)

_SETTING_UP = ("configure_model", "on_fit_start", "on_train_start")
_AROUND_A_BATCH = ("on_train_batch_start", "lr_scheduler_step", "on_train_batch_end", "on_validation_model_zero_grad")
_AMID_A_BATCH = (
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_validation_batch_start", "on_validation_batch_end"),
)
_OPENING_VALIDATION = ("val_dataloader", "on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_EVALUATIONS = ("validation", "test", "predict")
_REACH = 2**20


class RandomStreams(Adapter):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.plan = Plan(seed=0, epoch=0, rank=0, world=1, alike=(True, True, True))
        """Its seed is the root of the order and the streams: the same on all ranks once ``fit`` has connected them."""
        self._alike_is_settled = self._is_drawn = self._fitting = False
        self._shared_step = self.options.random_streams == "shared"
        self._script_seed: int | None = None
        self._left_seed: int | None = None
        self._fitted: int | None = None
        self._hooks = HookStreams(self._place)
        self._watched: set[str] = set()
        self._seeded_workers = ExitStack()
        self._restore: Callable[[], None] | None = None
        """Set while training."""
        self._restore_after_evaluation: Callable[[], None] | None = None

    @property
    def is_training(self) -> bool:
        return self._restore is not None

    # A run's start and end

    @override
    def configure_launcher(self, ddp: DDPStrategy) -> None:
        if isinstance(launcher := ddp.launcher, names.ForkLauncher):
            vars(launcher)["update_main_process_results"] = partial(_after_forked_run, launcher)

    @override
    def before_process_group(self) -> None:
        """Connecting resets the generators to ``seed_everything``'s seed."""
        self._script_seed, self._left_seed = script_seed(), left_seed()
        size, world = self.options.micro_batches_per_step, self.context.world_size
        step, whole_steps = size if size and size % world else None, size if self.options.invariant else None
        self.plan = replace(self.plan, rank=self.context.rank, world=world, step=step, whole_steps=whole_steps)
        self.plan = replace(self.plan, may_idle=bool(step) or accumulation.has_short_rounds(self.context))
        self._hooks, self._watched, self._fitting = HookStreams(self._place), set(), False

    @override
    def after_process_group(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._agree_on_seed()
            self._follow_fit()
        elif self._left_seed is not None:  # connecting has wiped what the last fit left for the next
            self._restore_after_evaluation = remember_generators()
        if self._ranks_may_differ:  # they evaluate unequal shares, so their generators have parted by the end hooks
            for kind in _EVALUATIONS:
                self._around(f"on_{kind}_epoch_start", lambda: None, self._pin_outside_training)
                for hook in (f"on_{kind}_{point}" for point in ("epoch_end", "end", "model_train")):
                    self._around(hook, partial(self._enter_end, hook), self._hooks.leave)

    def _agree_on_seed(self) -> None:
        module = self.trainer.lightning_module
        own = self._script_seed if self.options.seed is None else self.options.seed
        if self._left_seed is not None and self._fitted == id(module):  # it goes on, or follows a Tuner's trial
            own = self.plan.seed
        given, drawn, self._left_seed = self.context.control.broadcast(
            "the seed", (own, secrets.randbits(31), self._left_seed), 0
        )
        self.plan = replace(self.plan, seed=drawn if given is None else given, alike=(True, True, True))
        self._is_drawn, self._fitting, self._fitted = given is None, True, id(module)
        self._alike_is_settled = self.options.seed is not None or self.options.invariant or self._shared_step
        self._compare_ranks()

    def _follow_fit(self) -> None:
        events = self.context.events
        events.set_up_training_data.after(Order.DATA, partial(self.begin, "epoch start"))
        events.fetch_end.before(Order.DATA, partial(self.begin, "batch"))
        events.closure_end.before(Order.DATA, partial(self.begin, "update"))
        events.validation.around(Order.DATA, self._validate)
        events.evaluation_reset.around(Order.DATA, self._seed_workers, with_owner=True)
        events.epoch_end_hooks.before(Order.DATA, partial(self.begin, "epoch end"))
        if self._left_seed is not None:
            for hook in _SETTING_UP:
                self._around(hook, partial(self._enter_setup, hook), self._leave_setup)

    def adopt(self, seed: int, alike: Sequence[bool] | None) -> None:
        """Go on with a checkpoint's streams, unless the option names another seed."""
        if self.options.seed not in (None, seed):
            if self.plan.rank == 0:
                log.warning(
                    "The checkpoint was made with seed %d, and CollStrategy(seed=%d) replaces it. The order changes, "
                    "so an epoch that is under way repeats some samples and skips others.",
                    seed,
                    self.options.seed,
                )
            return
        if seed != self.plan.seed:
            self.plan, self._is_drawn = replace(self.plan, seed=seed), False
            log.info("Going on with the checkpoint's seed, %d.", seed)
        if alike is not None and not self._alike_is_settled:
            self.plan, self._alike_is_settled = replace(self.plan, alike=(alike[0], alike[1], alike[2])), True

    def before_reload(self, epoch: int) -> None:
        self._restore = self._restore or remember_generators()
        seed_all(self.plan.seed, "loaders", epoch, 0 if self.plan.alike[0] else self.plan.rank)

    @override
    def on_train_start(self) -> None:
        if self._restore is None:
            self._compare_ranks()  # scripts that seed by rank do so once they know it, as in setup()
            self._restore = remember_generators()
        if self._is_drawn:
            seed = self.plan.seed
            log.info("No seed was given, so %d was drawn. CollStrategy(seed=%d) repeats it.", seed, seed)
        if self.plan.rank == 0 and (layers := slowed_by_seeding(self.trainer.lightning_module)):
            log.warning(
                "The dropout inside %s makes the host wait for the GPU once per batch: each batch is seeded for exact "
                "resume, and cuDNN then rebuilds its dropout state. To avoid the wait, stack single layers with "
                "nn.Dropout between them.",
                ", ".join(layers),
            )
        if not self.trainer.lightning_module.automatic_optimization and "manual step" not in self._watched:
            self._watched.add("manual step")
            self.context.events.optimizer_step.around(Order.DATA, self._manual_step)

    @override
    def teardown(self) -> None:
        """Give the generators back to the script."""
        restore = self._restore or self._restore_after_evaluation
        if restore is not None:
            restore()
        if self._fitting or restore is not None:
            move_on(self._script_seed)
        self._restore = self._restore_after_evaluation = None
        self._hooks, self._fitting = HookStreams(self._place), False

    def _compare_ranks(self) -> None:
        if not self._alike_is_settled:
            marks = [mark % 2**61 for mark in (torch.initial_seed(), *peek_seeds()[1:])]
            most = self.context.control.all_max("the random generators", [*marks, *(-mark for mark in marks)])
            self.plan = replace(self.plan, alike=(most[0] == -most[3], most[1] == -most[4], most[2] == -most[5]))

    # Streams

    def begin(self, name: str) -> None:
        """Seed the generators for the code that ``name`` stands for."""
        if self._restore is None:  # training has not started
            self._hooks.follow(shared=False)
            return
        trainer, seed = self.trainer, self.plan.seed
        epoch, begun = names.data_epoch(trainer), names.batches_begun(trainer)
        own = name in ("batch", "step", "validation")
        if own:
            batch = max(begun - 1, 0) if name == "step" else begun
            seed_all(seed, name, epoch, self._shared_index(batch) if self._shared_step else self.plan.index_in(batch))
        elif name == "update":
            seed_all(seed, name, 0, trainer.global_step)
        elif name.startswith("epoch"):
            seed_all(seed, name, epoch)
        elif self._hooks_are_shared:
            seeds, epoch, index = self._place()
            seed_all(seeds, name, epoch, index)
        self._hooks.follow(shared=not own)
        if name in ("epoch start", "step", "validation"):
            self._hooks.forget()
        if name in ("epoch start", "validation"):
            self._watch_hooks()

    def _validate(self, run: Callable[[], Any]) -> Any:
        self.begin("validation")
        with self._seeded_workers:
            results = run()
        self.begin("after validation")
        return results

    def _seed_workers(self, loop: Any, reset: Callable[[], None]) -> None:
        """Left alone, persistent workers would go on from the validation before, which a resumed run has not had."""
        trainer = self.trainer
        place = names.data_epoch(trainer), self.plan.index_in(names.batches_begun(trainer))
        is_in_fit = loop is trainer.fit_loop.epoch_loop.val_loop
        for number, loader in enumerate(names.combined_loader(loop).flattened if is_in_fit else ()):
            if has_persistent_workers(loader):
                key = self.plan.seed, f"validation loader {number}", *place
                self._seeded_workers.enter_context(persistent_workers_seeded(loader, key))
        reset()

    @property
    def _ranks_may_differ(self) -> bool:
        return self.plan.world > 1 or self.options.invariant

    @property
    def _hooks_are_shared(self) -> bool:
        return any(self.plan.alike) and self._ranks_may_differ

    def _shared_index(self, batch: int) -> int:
        """Under invariance, any two batches of a step lie side by side on some world size, so all must draw alike."""
        unit = self.trainer.accumulate_grad_batches if self.options.invariant else 1
        return self.plan.first(batch // unit * unit)

    def _place(self) -> Place:
        seeds = seeds_of_rank(self.plan.seed, self.plan.rank, self.plan.alike)
        if self._restore is None:
            return seeds, 0, 0
        batch = max(names.batches_begun(self.trainer) - 1, 0)
        return seeds, names.data_epoch(self.trainer), self._shared_index(batch)

    def _watch_hooks(self) -> None:
        """Seeding takes time, so the hooks of each batch get a stream only if the user has written one."""
        if not self._hooks_are_shared:
            return
        trainer, hooks = self.trainer, self._hooks
        for hook in {*_AROUND_A_BATCH, *_AMID_A_BATCH, *_OPENING_VALIDATION, "optimizer_step"} - self._watched:
            if hook in _OPENING_VALIDATION:
                self._around(hook, partial(hooks.enter, hook, True), partial(hooks.leave, _REACH))
            elif hook == "optimizer_step":  # its code, or the optimizer's, may draw before it calls the closure
                if not has_user_hook(trainer, hook) and not any(map(_has_own_step, trainer.optimizers)):
                    continue
                self._around(hook, partial(hooks.enter, hook, True), None)
                self.context.events.training_step.around(Order.DATA, self._own_step)
            elif has_user_hook(trainer, hook):
                self._around(hook, partial(hooks.enter, hook, hook in _AMID_A_BATCH), hooks.leave)
            else:
                continue
            self._watched.add(hook)

    def _around(self, hook: str, before: Callable[[], None], after: Callable[[], None] | None) -> None:
        # Hooks that are found once training runs get their stream before anything else happens.
        order = Order.DATA if self._restore is None else Order.RANDOM_STREAMS
        self.context.events.around_all_hooks(order, hook, before, after)

    def _enter_setup(self, hook: str) -> None:
        """Lightning has reset the generators, as ``setup`` needs for splitting the data, but this is another model."""
        if self.plan.seed == self._left_seed and self._restore is None:
            self._hooks.enter(hook, True)

    def _leave_setup(self) -> None:
        self._hooks.leave(_REACH)
        self._hooks.follow(shared=False)

    def _pin_outside_training(self) -> None:
        if self._restore is None or self.trainer.sanity_checking:
            self._hooks.follow(shared=False)
            self._hooks.pin()

    def _enter_end(self, hook: str) -> None:
        if self._restore is None or self._hooks_are_shared:
            self._hooks.enter(hook, True)

    def _own_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._hooks.leave()
        return step(*args, **kwargs)

    def _manual_step(
        self, step: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The closure and the rest of a manual ``training_step`` go on with the batch's stream."""
        restore = remember_generators()

        def go_back() -> None:
            restore()
            self._hooks.follow(shared=False)

        def run_closure() -> Any:
            nonlocal restore
            go_back()
            loss = closure()
            restore = remember_generators()
            return loss

        if self._hooks_are_shared and _has_own_step(optimizer):
            self._hooks.enter("optimizer_step", False)
        try:
            return step(optimizer, run_closure, *args, **kwargs)
        finally:
            go_back()


def _has_own_step(optimizer: object) -> bool:
    return is_user_code(type(optimizer).step)  # type: ignore[attr-defined]


def _after_forked_run(launcher: Any, trainer: Trainer, extra: dict[str, Any]) -> None:
    """The script has had its ranks forked or spawned, and so has not trained itself."""
    if trainer.state.fn == TrainerFn.FITTING:
        move_on(script_seed())
    type(launcher).update_main_process_results(launcher, trainer, extra)
