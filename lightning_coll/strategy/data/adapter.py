"""Sample order and accumulation while training."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, RandomSampler
from typing_extensions import override

from lightning_coll.engines.data.batch_iterator import EpochBatchIterator
from lightning_coll.engines.data.choose_source import as_given, make_source, takes_our_sampler
from lightning_coll.engines.data.one_process_epoch import OneProcessEpoch
from lightning_coll.engines.data.rounds import FULL, Round
from lightning_coll.engines.data.source import Source
from lightning_coll.engines.data.step_rounds import StepRounds, row_limit
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy import lightning_versions as versions
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.data import accumulation, uneven_data
from lightning_coll.strategy.data.random_streams import RandomStreams
from lightning_coll.strategy.data.training_loop import EpochLength, ResumableCombinedLoader, end_short_epoch
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.patches import Patches


class BatchWeigher(Protocol):
    """Decides what the present batch adds to the gradient."""

    def stand_in(self) -> None: ...
    def average_over(self, count: int) -> None: ...
    def add_in_order(self, ranks: Sequence[int]) -> None: ...


class DataAdapter(Adapter):
    def __init__(self, context: RunContext, weigher: BatchWeigher) -> None:
        super().__init__(context)
        self._weigher = weigher
        self.streams = RandomStreams(context)
        self.batches: EpochBatchIterator | None = None
        self._steps: StepRounds | None = None
        self.loaders_epoch = 0
        """The epoch for which ``train_dataloader()`` was called, in this run or in the one that it resumes."""
        self.epoch_is_over = False
        """Set for a resumed epoch of which only the validation and the end hooks are left."""
        self._sources: list[Source] | None = None
        self._said: set[str] = set()
        self._setting_up = Patches()
        self._short_steps: uneven_data.ShortSteps | None = None
        self._resumed_stand_in: int | None = None
        self._length, self._epochs_starting = EpochLength(), 0
        self._resumed = self._was_estimated = self._has_new_loaders = False

    @property
    def micro_batch_index(self) -> int:
        """The place of this rank's present batch among the epoch's batches of all ranks."""
        number = max(names.batches_begun(self.trainer) - 1, 0)
        return self._steps.index(number) if self._steps else self.streams.plan.index(number)

    @property
    def round(self) -> Round:
        """Which ranks have a real batch, in the round that the training loop has begun."""
        rounds = self._steps or self.batches
        return FULL if rounds is None else rounds.round(names.batches_begun(self.trainer) - 1)

    def real_ranks(self) -> Sequence[int] | None:
        return self.round.ranks

    def is_stand_in(self) -> bool:
        """Of that round, or of the one whose last hooks a resumed run calls."""
        was_one = self._resumed_stand_in is not None and self._resumed_stand_in == self.trainer.fit_loop.total_batch_idx
        return was_one or self.round.is_stand_in

    @override
    def configure_launcher(self, ddp: DDPStrategy) -> None:
        self.streams.configure_launcher(ddp)

    @override
    def before_process_group(self) -> None:
        self.streams.before_process_group()

    @override
    def after_process_group(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._follow_fit()
        self.streams.after_process_group()

    def _follow_fit(self) -> None:
        trainer, events = self.trainer, self.context.events
        self.batches, self._steps, self._said = None, None, set()
        self._resumed = self.epoch_is_over = self._has_new_loaders = False
        self._resumed_stand_in = None
        if size := self.options.micro_batches_per_step:
            accumulation.set_accumulation(trainer, size)
            if self.options.invariant:
                accumulation.convert_units(trainer, self.context.patches, size)
        events.add_sampler.around(Order.DATA, _keep_as_given)
        events.request_training_loaders.around(Order.DATA, self._request_loaders)
        events.load_loader_states.around(Order.DATA, lambda _: self._make_iterator())
        events.set_up_training_data.after(Order.DATA, self._after_data_setup)
        events.epoch_start_hooks.around(Order.DATA, self._start_epoch)
        events.epoch_fetcher_start.after(Order.DATA, self._open_epoch)
        events.epoch_batches.after(Order.DATA, lambda: end_short_epoch(trainer, self._steps or self.iterator))
        events.epoch_end_hooks.before(Order.DATA, lambda: self.iterator.end_epoch(names.epoch_is_whole(trainer)))
        if versions.validates_by_the_clock(trainer):  # each rank would go by its own clock
            events.validation_is_due.around(Order.DATA, self._is_due_on_any_rank)

    def _is_due_on_any_rank(self, is_due: Callable[[Any], bool], fetcher: Any) -> bool:
        return self.trainer.strategy.reduce_boolean_decision(is_due(fetcher), all=False)

    @override
    def after_setup(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING and self.options.invariant:
            accumulation.check_schedulers(self.trainer)

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        if self._sources is None:
            return dataloader
        given = dataloader = as_given(dataloader)
        if isinstance(dataloader, DataLoader) and not takes_our_sampler(dataloader) and not self.options.invariant:
            shuffle = isinstance(dataloader.sampler, RandomSampler)  # ddp would shuffle it in any case
            dataloader = names.add_stock_sampler(self.trainer, dataloader, shuffle, RunningStage.TRAINING)
        plan = replace(self.streams.plan, epoch=self.loaders_epoch)
        source = make_source(dataloader, plan, len(self._sources), names.may_shard(self.trainer))
        if self.options.invariant:
            accumulation.check_source(source, given)
        self._sources.append(source)
        uneven_data.accept_any_lengths(self.context, self._setting_up)
        return source.loader

    @override
    def on_train_start(self) -> None:
        self.streams.on_train_start()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.streams.begin("step")
        if (now := self.round).ranks is not None:
            self._weigher.add_in_order(now.ranks)
            if now.is_stand_in:
                self._weigher.stand_in()
        if self.batches is not None and self.batches.is_uneven:
            self._short_steps = self._short_steps or uneven_data.ShortSteps(self.context)
            if (count := self._short_steps.count(now)) is not None:
                self._weigher.average_over(count)

    @override
    def teardown(self) -> None:
        self._sources, trained = None, self.streams.is_training
        self._setting_up.undo()
        self._short_steps = None
        self.streams.teardown()
        if trained and self.batches is not None:
            self.batches.close()
        if self._steps:
            self._steps.end_epoch()

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        plan = self.streams.plan
        state = {"seed": plan.seed, "alike": list(plan.alike), "loaders_epoch": self.loaders_epoch}
        if (ranks := self.round.ranks) is not None:
            state["short_round"] = {"number": self.trainer.fit_loop.total_batch_idx, "ranks": list(ranks)}
        return state

    def load_state_dict(self, record: dict[str, Any]) -> None:
        self.streams.adopt(record["seed"], record.get("alike") if record["world"] == self.context.world_size else None)
        self._resumed, short = True, record.get("short_round")
        was_idle = short and record["world"] == self.context.world_size and self.context.rank not in short["ranks"]
        self._resumed_stand_in = short["number"] if short and was_idle else None
        if self.batches is None or names.reload_period(self.trainer):
            self.loaders_epoch = record["loaders_epoch"]

    # Loaders

    @property
    def iterator(self) -> EpochBatchIterator:
        """``batches``, where the loaders are known to have been set up."""
        assert self.batches is not None
        return self.batches

    def _request_loaders(self, train_dataloader: Callable[[], Any]) -> ResumableCombinedLoader:
        if self.batches is not None:
            self.batches.close()
        self._sources, self._has_new_loaders = [], True
        epoch, period = names.data_epoch(self.trainer), names.reload_period(self.trainer)
        if not self._resumed:
            self.loaders_epoch = epoch
        elif period:
            self.loaders_epoch = epoch - (epoch - self.loaders_epoch) % period
        if self.loaders_epoch:  # the first loaders come from the script's own seeding, as under ddp
            self.streams.before_reload(self.loaders_epoch)
        progress: Any = self.trainer.fit_loop.epoch_progress.current
        now = progress.completed
        if period:  # after a resume, ``current_epoch`` must be that of the call which this one repeats
            progress.completed = self.loaders_epoch
        try:
            given = train_dataloader()
        finally:
            progress.completed = now
        if isinstance(given, CombinedLoader):
            return ResumableCombinedLoader(given.iterables, names.loader_mode(given))
        return ResumableCombinedLoader(given, "max_size_cycle")

    def _make_iterator(self) -> None:
        trainer, sources, self._sources = self.trainer, self._sources, None
        assert sources is not None
        self._setting_up.undo()
        self._was_estimated = not trainer.optimizers  # only estimated_stepping_batches asks this early
        loader = names.combined_loader(trainer.fit_loop)
        mode, limit = names.loader_mode(loader), trainer.limit_train_batches
        plan, control = self.streams.plan, self.context.control
        rows, when_dry = row_limit(plan, limit), uneven_data.when_dry(self.context)
        kind = OneProcessEpoch if plan.may_idle else EpochBatchIterator
        self.batches = loader.batches = kind(sources, mode, rows, control, self._said, when_dry)
        self.batches.compares_places = uneven_data.may_lose_a_rank(self.context)
        if plan.step:
            assert isinstance(self.batches, OneProcessEpoch)
            self._steps = StepRounds(self.batches, limit, when_dry)
            self.batches.say(accumulation.describe_idling(plan.step, plan.world), warn=False)
        loader.rounds = self._steps or self.batches

    def _after_data_setup(self) -> None:
        if self._has_new_loaders:
            self._has_new_loaders = False
            names.last_reload_epoch.set(self.trainer, self.loaders_epoch)
            self._length = EpochLength(self.trainer.fit_loop.max_batches)
        for source in self.batches.sources if self.batches and self._epochs_starting else ():
            source.set_epoch(names.data_epoch(self.trainer))

    def _start_epoch(self, hooks: Callable[[], None]) -> None:
        """They set the data up once. A learning-rate finder among them runs epochs of its own."""
        self._epochs_starting += 1
        try:
            hooks()
        finally:
            self._epochs_starting -= 1

    def _open_epoch(self) -> None:
        trainer, batches = self.trainer, self._steps or self.iterator
        window = trainer.accumulate_grad_batches
        if self.epoch_is_over:
            self.epoch_is_over, batches.ended_early = False, self.iterator.ended_early
            length = batches.length if batches.ended_early else batches.length and names.batches_begun(trainer)
        else:
            plan = replace(self.streams.plan, epoch=names.data_epoch(trainer))
            batches.open(plan, window, self._was_estimated or bool(trainer.lr_scheduler_configs))
            length, self._short_steps = batches.length, None
        self._length.tell(trainer, length, window if self.options.invariant else 1)
        fetcher, first = names.fetcher(trainer.fit_loop), batches.read
        names.combined_loader(trainer.fit_loop).fetcher = fetcher
        iter(fetcher)
        fetcher.fetched += first


def _keep_as_given(add_sampler: Callable[..., object], loader: object, shuffle: bool, mode: RunningStage) -> object:
    """Lightning's sampler would come before ``process_dataloader``, and hide the order that was asked for."""
    return loader if mode == RunningStage.TRAINING else add_sampler(loader, shuffle=shuffle, mode=mode)
