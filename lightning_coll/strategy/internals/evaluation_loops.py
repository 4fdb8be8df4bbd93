"""Lightning's validation, test and prediction loops, as far as unpadded data needs them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage

from lightning_coll.engines.evaluation.lockstep import NO_BATCH
from lightning_coll.strategy.patches import Patches

set_sampler_epoch = _set_sampler_epoch
record_batch_indices = _IndexBatchSamplerWrapper
"""Wraps a batch sampler so that a ``BasePredictionWriter`` learns the indices of each batch."""


def evaluation_loops(trainer: Trainer) -> tuple[_EvaluationLoop, ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop


def unwrap_sampler(sampler: Any) -> Any:
    """The inverse of ``record_batch_indices``."""
    return sampler._batch_sampler if isinstance(sampler, _IndexBatchSamplerWrapper) else sampler


def replace_sharding(trainer: Trainer, patches: Patches, shard: Callable[[Any, RunningStage], Any]) -> None:
    """Offer each evaluation loader to ``shard``. Where that returns None, Lightning adds its own sampler.

    Unlike ``process_dataloader``, this knows the loader's stage even when it is built ahead of that stage.
    """

    def prepare(original: Callable[..., Any], dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        sharded = None if mode == RunningStage.TRAINING else shard(dataloader, mode)
        return original(dataloader, shuffle=shuffle, mode=mode) if sharded is None else sharded

    patches.wrap(trainer._data_connector, "_prepare_dataloader", prepare)


def before_each_pass(trainer: Trainer, patches: Patches, action: Callable[[list[Any], bool], None]) -> None:
    """On every rank, before a loop iterates its loaders: call ``action`` with them, and whether short ones cycle."""

    def reset(loop: Any, original: Callable[[], None]) -> None:
        action(loop._combined_loader.flattened, loop._combined_loader._mode == "max_size_cycle")
        original()

    for loop in (*evaluation_loops(trainer), trainer.predict_loop):
        patches.wrap(loop, "reset", partial(reset, loop))


def run_in_rounds(trainer: Trainer, patches: Patches, in_step: Callable[[Any], Any], end: Callable[[], None]) -> None:
    """Fetch through ``in_step(fetcher)``, which may yield ``NO_BATCH``, and call ``end`` after each loader."""

    def reset(loop: _EvaluationLoop, original: Callable[[], None]) -> None:
        original()
        if not isinstance(loop._data_fetcher, _DataLoaderIterDataFetcher):  # there the step itself fetches
            loop._data_fetcher = in_step(loop._data_fetcher)

    def step(loop: _EvaluationLoop, original: Callable[..., None], batch: Any, *args: Any) -> None:
        if batch is NO_BATCH:
            _sit_out(loop, dataloader_idx=args[1])
        else:
            original(batch, *args)

    def store(original: Callable[[], None]) -> None:
        end()
        original()

    for loop in evaluation_loops(trainer):
        patches.wrap(loop, "reset", partial(reset, loop))
        patches.wrap(loop, "_evaluation_step", partial(step, loop))
        patches.wrap(loop, "_store_dataloader_outputs", store)


def never_skip_alone(trainer: Trainer, patches: Patches, on_any_rank: Callable[[bool], bool]) -> None:
    """Make a rank whose loaders are all empty run the loop and its hooks, if another rank does."""

    def setup_data(loop: Any, name: str, original: Callable[[], None]) -> None:
        original()
        counts = getattr(loop, name)
        if on_any_rank(any(counts)) and not any(counts):
            setattr(loop, name, [1] * len(counts))

    for loop in evaluation_loops(trainer):
        patches.wrap(loop, "setup_data", partial(setup_data, loop, "_max_batches"))
    patches.wrap(trainer.predict_loop, "setup_data", partial(setup_data, trainer.predict_loop, "max_batches"))


def _sit_out(loop: _EvaluationLoop, dataloader_idx: int) -> None:
    """Do the bookkeeping of a step, and call no hook. This rank may be the one that writes the others' values."""
    connector = loop.trainer._logger_connector
    connector.on_batch_start(None, dataloader_idx if loop._is_sequential and loop.num_dataloaders > 1 else None)
    connector.on_batch_end()
    loop.batch_progress.increment_by(1, loop.batch_progress.is_last_batch)
    if not loop.trainer.sanity_checking:
        loop._has_run = True
        connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[dataloader_idx])
        loop._seen_batches_per_dataloader[dataloader_idx] += 1
