"""Sample order, random streams and accumulation while training."""

import os
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_coll.engines.data.feed import Feed
from lightning_coll.engines.data.loader_sources import as_given, make_source, takes_our_sampler
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.source import Source
from lightning_coll.engines.data.streams import chosen_seed, remember_generators, seed_all
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy import step_size
from lightning_coll.strategy.internals import training_loop as lightning
from lightning_coll.strategy.internals.loaders import keep_loaders_as_given, may_shard, with_stock_sampler
from lightning_coll.strategy.parts.part import Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)


class TrainingData(Part):
    """Sample order, random streams and accumulation while training."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self.seed = 0
        """The root of the order and the streams: the same on all ranks once ``fit`` has connected them."""
        self.seed_is_drawn = False
        self.feed: Feed | None = None
        self.loaders_epoch = 0
        """The epoch for which ``train_dataloader()`` was called, in this run or in the one that it resumes."""
        self.resumed = False
        self.epoch_is_over = False
        """Set for a resumed epoch of which only the validation and the end hooks are left."""
        self._alike = False
        self._rank, self._world = 0, 1  # the strategy reads them from the environment each time
        self._sources: list[Source] | None = None
        self._said: set[str] = set()
        self._restore_generators: Callable[[], None] | None = None

    @property
    def micro_batch_index(self) -> int:
        """The place of this rank's present batch among the epoch's batches of all ranks."""
        return self._index_of(max(lightning.batches_begun(self.trainer) - 1, 0))

    def _index_of(self, batch: int) -> int:
        return batch * self._world + self._rank

    @override
    def after_process_group(self) -> None:
        trainer, patches = self.trainer, self.strategy.patches
        self._rank, self._world = self.strategy.global_rank, self.strategy.world_size
        if trainer.state.fn != TrainerFn.FITTING:
            return
        self.feed, self.resumed, self.epoch_is_over, self._said = None, False, False, set()
        if size := self.options.micro_batches_per_step:
            step_size.set_accumulation(trainer, size)
            if self.options.invariant:
                step_size.convert_units(trainer, patches, size)
        self._agree_on_seed()
        keep_loaders_as_given(trainer, patches, [RunningStage.TRAINING])
        lightning.feed_the_loop(trainer, patches, self._before_loaders, self._make_feed)
        lightning.around_epochs(trainer, patches, self._open_feed, self._end_feed)
        lightning.mark_streams(trainer, patches, self._begin_stream)
        lightning.agree_on_timed_validation(trainer, patches)

    @override
    def after_setup(self) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            return
        if self.options.invariant:
            step_size.check_schedulers(self.trainer)
        if not self.trainer.lightning_module.automatic_optimization:
            self.strategy.patches.wrap(self.strategy, "optimizer_step", _keep_own_stream)

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        if self._sources is None:
            return dataloader
        given = dataloader = as_given(dataloader)
        if isinstance(dataloader, DataLoader) and not takes_our_sampler(dataloader) and not self.options.invariant:
            dataloader = with_stock_sampler(self.trainer, dataloader, RunningStage.TRAINING)
        source = make_source(dataloader, self._plan(self.loaders_epoch), len(self._sources), may_shard(self.trainer))
        if self.options.invariant:
            step_size.check_source(source, given)
        self._sources.append(source)
        return source.loader

    @override
    def on_train_start(self) -> None:
        self._restore_generators = self._restore_generators or remember_generators()
        if self.seed_is_drawn:
            log.info("No seed was given, so %d was drawn. CollStrategy(seed=%d) repeats it.", self.seed, self.seed)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        seed_all(self.seed, "step", lightning.data_epoch(self.trainer), self.micro_batch_index)

    @override
    def teardown(self) -> None:
        restore, self._restore_generators, self._sources = self._restore_generators, None, None
        if restore is not None:
            restore()
            if self.feed is not None:
                self.feed.close()

    # Random streams

    def _agree_on_seed(self) -> None:
        own = self.options.seed
        if own is None:
            exported = os.environ.get("PL_GLOBAL_SEED")
            own = chosen_seed(torch.default_generator) if exported is None else int(exported)
        state = torch.initial_seed() if self.options.seed is None else own
        everyone = self.strategy.control.gather("the seed", (own, secrets.randbits(31), state))
        given, drawn, _ = everyone[0]
        self.seed, self.seed_is_drawn = drawn if given is None else given, given is None
        self._alike = self.options.invariant or len({state for *_, state in everyone}) == 1

    def _begin_stream(self, name: str) -> None:
        """What belongs to a batch differs between ranks. What may change weights or datasets is the same on all."""
        if self._restore_generators is None:  # training has not started
            return
        trainer = self.trainer
        epoch = lightning.data_epoch(trainer)
        if name == "update":
            seed_all(self.seed, name, 0, trainer.global_step)
        elif name in ("batch", "validation"):
            seed_all(self.seed, name, epoch, self._index_of(lightning.batches_begun(trainer)))
        else:
            seed_all(self.seed, name, epoch)

    # Loaders

    def _plan(self, epoch: int) -> Plan:
        return Plan(
            seed=self.seed,
            epoch=epoch,
            rank=self.strategy.global_rank,
            world=self.strategy.world_size,
            whole_steps=self.options.micro_batches_per_step if self.options.invariant else None,
            seeded_alike=self._alike,
        )

    def _before_loaders(self) -> int:
        if self.feed is not None:
            self.feed.close()
        self._sources = []
        epoch, period = lightning.data_epoch(self.trainer), lightning.reload_period(self.trainer)
        if not self.resumed:
            self.loaders_epoch = epoch
        elif period:
            self.loaders_epoch = epoch - (epoch - self.loaders_epoch) % period
        if self.loaders_epoch:  # the first loaders come from the script's own seeding, as under ddp
            self._restore_generators = self._restore_generators or remember_generators()
            seed_all(self.seed, "loaders", self.loaders_epoch, 0 if self._alike else self.strategy.global_rank)
        return self.loaders_epoch

    def _make_feed(self, mode: str) -> Feed:
        sources, self._sources = self._sources, None
        assert sources is not None
        self.feed = Feed(sources, mode, self.trainer.limit_train_batches, self.strategy.control, self._said)
        return self.feed

    def _open_feed(self) -> Feed:
        trainer, feed = self.trainer, self.feed
        assert feed is not None
        window = trainer.accumulate_grad_batches
        if self.epoch_is_over:
            self.epoch_is_over, length = False, feed.length and lightning.batches_begun(trainer)
        else:
            feed.open(self._plan(lightning.data_epoch(trainer)), window)
            length = feed.length
        lightning.set_epoch_length(trainer, length, window if self.options.invariant else 1)
        return feed

    def _end_feed(self, whole: bool) -> None:
        assert self.feed is not None
        self.feed.end_epoch(whole)


def _keep_own_stream(
    step: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
) -> Any:
    """The rest of a manual ``training_step`` goes on with the rank's own stream, not with that of the update."""
    restore = remember_generators()

    def run_closure() -> Any:
        nonlocal restore
        restore()
        loss = closure()
        restore = remember_generators()
        return loss

    try:
        return step(optimizer, run_closure, *args, **kwargs)
    finally:
        restore()
