"""Puts our samplers into the loaders of validation, test and prediction, in the place of Lightning's."""

from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_coll.engines.data.loader_copy import can_copy, index_sampler, with_index_sampler
from lightning_coll.engines.metrics.samplers import (
    EvaluationSampler,
    OwnDatasetSampler,
    PreshardedSampler,
    can_unpad,
    sharding_sampler,
)
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.patches import Patches


class EvaluationLoaders:
    """Also knows which batches of the current pass are repeats."""

    def __init__(self, context: RunContext, warn: Callable[[str], None]) -> None:
        self._context, self._warn = context, warn
        self._samplers: list[EvaluationSampler | None] = []
        self._mode = "sequential"

    def attach(self) -> None:
        events = self._context.events
        events.set_up_evaluation_data.around(Order.METRICS, self._never_skip_alone, with_owner=True)
        if self._context.options.exact_eval:
            # Unlike ``process_dataloader``, this knows a loader's stage even when it is built ahead of that stage.
            events.add_sampler.around(Order.METRICS, self._add_sampler)
            events.evaluation_reset.around(Order.METRICS, self._agree_on_order, with_owner=True)

    def sampler(self, loader: int) -> EvaluationSampler | None:
        """Ours, if that loader has one and runs by itself."""
        return self._samplers[loader] if loader < len(self._samplers) and self._mode == "sequential" else None

    def is_repeat(self, loader: int, index: int) -> bool:
        samplers = [self.sampler(loader)] if self._mode == "sequential" else self._samplers
        shards = [None if sampler is None else sampler.shard() for sampler in samplers]
        # Of loaders that run side by side, those that have ended have no say.
        repeats = [bool(one and index in one.repeats) for one in shards if not one or index < len(one.batches)]
        return any(repeats) and (self._mode == "min_size" or all(repeats))

    def _never_skip_alone(self, loop: Any, proceed: Callable[[], None]) -> None:
        """Make a rank whose loaders are all empty run the loop and its hooks, if another rank does."""
        proceed()
        counts = _batch_counts(loop)
        if self._context.control.all_max("setting up the evaluation data", [any(counts)])[0] and not any(counts):
            counts[:] = [1] * len(counts)

    def _add_sampler(self, proceed: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage) -> object:
        sharded = None if mode == RunningStage.TRAINING else self._shard(loader, mode)
        return proceed(loader, shuffle=shuffle, mode=mode) if sharded is None else sharded

    def _shard(self, loader: Any, stage: RunningStage) -> DataLoader | None:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        if (earlier := _our_sampler(loader)) is not None:  # Lightning writes our copies into the user's CombinedLoader
            loader = earlier.whole_loader
        context, sharder, predicting = self._context, sharding_sampler(loader), stage == RunningStage.PREDICTING
        if sharder is None and not names.may_shard(context.trainer):
            return None
        if sharder is loader.sampler and names.may_shard(context.trainer) and _only_knows_the_world(loader):
            sharder = None
        kind = self._sampler_class(loader, sharder, predicting)
        if kind is None:
            return None if sharder is None or sharder is loader.sampler else loader
        limit = self._limit(stage)
        sampler = kind(loader, context.rank, context.world_size, predicting, limit if isinstance(limit, int) else None)
        if loader.batch_sampler is None:
            return with_index_sampler(loader, sampler)
        copy = with_index_sampler(loader, names.IndexRecorder(sampler) if predicting else sampler)
        vars(copy)["sampler"] = sampler.sampler
        return copy

    def _sampler_class(self, loader: DataLoader, sharder: Any, predicting: bool) -> type[EvaluationSampler] | None:
        context, size = self._context, sized_len(loader.dataset) or 0
        if not can_copy(loader):
            if size % context.world_size and not predicting:
                self._warn_of_miscount(f"{type(loader).__name__} starts iterating in its constructor")
            return None
        largest, negated_smallest = context.control.all_max("the size of the evaluation data", [size, -size])
        same_dataset = largest == -negated_smallest
        if sharder is None and not same_dataset:
            self._warn(
                f"An evaluation dataset has between {-negated_smallest} and {largest} samples, depending on the rank. "
                "Each rank evaluates all of its own."
            )
            return OwnDatasetSampler
        if sharder is None or (same_dataset and can_unpad(loader, context.rank, context.world_size)):
            return EvaluationSampler
        return PreshardedSampler if same_dataset and size and sized_len(loader) is not None else None

    def _agree_on_order(self, loop: Any, proceed: Callable[[], None]) -> None:
        trainer, combined = self._context.trainer, names.combined_loader(loop)
        stage = RunningStage.PREDICTING if loop is trainer.predict_loop else names.stage(loop)
        self._samplers, self._mode = list(map(_our_sampler, combined.flattened)), names.loader_mode(combined)
        for at, sampler in enumerate(self._samplers):
            if sampler is None:
                continue
            if trainer.state.fn == TrainerFn.FITTING:  # otherwise Lightning has done so, in setting up the data
                names.set_sampler_epoch(sampler.whole_loader, names.data_epoch(trainer))
            sampler.agree(self._context.control)
            if sampler.miscounts:
                self._warn_of_miscount(f"{type(sharding_sampler(sampler.whole_loader)).__name__} splits the data")
            if sized_len(sampler) is not None:  # a limit that covers all rounds covers a batch set apart too
                count = names.count_batches(stage, sampler.rounds(), self._limit(stage))
                _batch_counts(loop)[at] = len(combined.flattened[at]) if count == sampler.rounds() else count
        told = Patches()  # Lightning would give the epoch to the user's samplers again, through ours
        for stand_in in (one for ours in self._samplers if ours is not None for one in (ours, ours.sampler)):
            if hasattr(stand_in, "set_epoch"):
                told.set(stand_in, "set_epoch", lambda _: None)
        try:
            proceed()
        finally:
            told.undo()

    def _limit(self, stage: RunningStage) -> float:
        return getattr(self._context.trainer, f"limit_{stage.dataloader_prefix}_batches")

    def _warn_of_miscount(self, cause: str) -> None:
        self._warn(
            f"In evaluation, {cause}, so that some samples count twice or not at all on {self._context.world_size} "
            "ranks. A plain DataLoader over the whole dataset is dealt out exactly."
        )


def _batch_counts(loop: Any) -> list[float]:
    return loop.max_batches if loop is loop.trainer.predict_loop else names.max_batches(loop)


def _only_knows_the_world(loader: DataLoader) -> bool:
    """Whether a sampler with a ``world_size`` yields the whole dataset all the same."""
    size = sized_len(loader.dataset) or 0
    return not isinstance(loader.sampler, DistributedSampler) and size > 1 and sized_len(loader.sampler) == size


def _our_sampler(loader: object) -> EvaluationSampler | None:
    sampler = index_sampler(loader) if isinstance(loader, DataLoader) else None
    sampler = names.recorded_sampler(sampler) if isinstance(sampler, names.IndexRecorder) else sampler
    return sampler if isinstance(sampler, EvaluationSampler) else None
