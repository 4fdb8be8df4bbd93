"""``micro_batches_per_step``, and the Trainer's settings that count the batches of one rank."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset

from lightning_coll.engines.data.sharding import GlobalOrderSource, PreShardedSource
from lightning_coll.engines.data.source import Source
from lightning_coll.errors import ConfigError
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.data.training_loop import takes_iterator
from lightning_coll.strategy.patches import Patches
from lightning_coll.strategy.user_code import callbacks_of

log = get_logger(__name__)

_INVARIANT = "deterministic='invariant'"


def set_accumulation(trainer: Trainer, size: int) -> None:
    """Make one optimizer step take ``size`` batches over all ranks."""
    world, option = trainer.world_size, f"micro_batches_per_step={size}"
    rounds = -(-size // world)
    if world > size:
        raise ConfigError(
            f"{option} is too few for {world} ranks: a micro-batch is never split, so {world - size} of them would "
            f"have no work in any step. Use at most {size} ranks, or raise it to {world} and lower the batch size."
        )
    if size % world and takes_iterator(trainer):
        raise ConfigError(
            f"{option} leaves some of {world} ranks idle in a step's last round, which cannot be arranged while "
            f"training_step takes a dataloader_iter. Let it take a batch, or use a world size that divides {size}."
        )
    if not trainer.lightning_module.automatic_optimization:
        raise ConfigError(
            f"{option} cannot hold under manual optimization, where training_step decides when to step. Use automatic "
            f"optimization, or remove the option (and with it {_INVARIANT})."
        )
    if callbacks_of(trainer, GradientAccumulationScheduler):
        raise ConfigError(f"{option} and GradientAccumulationScheduler both set the accumulation. Remove one of them.")
    if trainer.accumulate_grad_batches not in (1, rounds):
        raise ConfigError(
            f"{option} on {world} ranks means an accumulation of {rounds}, which conflicts with "
            f"Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches}). Remove the Trainer's argument."
        )
    trainer.accumulate_grad_batches = rounds


def has_short_rounds(context: RunContext) -> bool:
    """Whether an epoch's last round gets stand-ins, since repeated samples would make steps depend on the world size.

    Under invariance it is always full. Local SGD depends on the world size anyway.
    """
    options = context.options
    is_needed = options.micro_batches_per_step and not options.invariant and options.grad_sync != "local_sgd"
    return bool(is_needed) and context.world_size > 1 and not takes_iterator(context.trainer)


def describe_idling(size: int, world: int) -> str:
    rounds = -(-size // world)
    idle, fewest = rounds * world - size, -(-size // rounds)
    return (
        f"micro_batches_per_step={size} takes {rounds} rounds on {world} ranks. In the last, {idle} of them "
        f"{'is' if idle == 1 else 'are'} idle: {idle / (rounds * world):.0%} of all work."
    ) + f" {fewest} ranks would need no more rounds." * (fewest < world)


def convert_units(trainer: Trainer, patches: Patches, size: int) -> None:
    """Under invariance, counts of training batches are over all ranks, and must make whole steps."""
    if callbacks_of(trainer, StochasticWeightAveraging):
        raise ConfigError(
            f"{_INVARIANT} cannot hold with StochasticWeightAveraging, whose last epoch changes the accumulation. "
            "Use the WeightAveraging callback, or deterministic=True."
        )
    if takes_iterator(trainer):
        raise ConfigError(
            f"{_INVARIANT} must hand out the micro-batches itself, but training_step takes a dataloader_iter. "
            "Let it take a batch, or use deterministic=True."
        )
    if steps := int(trainer.fast_dev_run):  # type: ignore[attr-defined]
        patches.set(trainer, "limit_train_batches", steps * trainer.accumulate_grad_batches)
        return
    for name in ("limit_train_batches", "val_check_interval"):
        count = getattr(trainer, name, None)  # absent if it is a time
        if not isinstance(count, int) or count == 0:
            continue
        if count % size:
            raise ConfigError(
                f"Under {_INVARIANT}, Trainer({name}={count}) counts micro-batches over all ranks, and must make whole "
                f"steps of micro_batches_per_step={size}. Use {-(-count // size) * size}, or {count * size} for "
                f"{count} optimizer steps."
            )
        patches.set(trainer, name, count // size * trainer.accumulate_grad_batches)
        log.info("%s=%d counts micro-batches over all ranks: %d optimizer steps.", name, count, count // size)


def check_source(source: Source, loader: Any) -> None:
    """Refuse training data whose micro-batches would depend on the world size."""
    name = type(loader).__name__
    if isinstance(source, GlobalOrderSource):
        if getattr(loader, "in_order", True):
            return
        cause, fix = "a loader with in_order=False, whose order depends on timing", "Remove in_order"
    elif isinstance(source, PreShardedSource):
        cause = "a sampler that has no length or shards the data itself"
        fix = "Give the loader a sampler over all the data (or shuffle=True) and leave use_distributed_sampler on"
    elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        cause, fix = f"{name}, which makes its batches in a way of its own", "Use a plain DataLoader"
    else:
        cause = f"iterable training data ({type(getattr(loader, 'dataset', loader)).__name__})"
        fix = "Use a DataLoader over a map-style dataset"
    raise ConfigError(
        f"{_INVARIANT} deals one global order of samples to the ranks, which it cannot do with {cause}. "
        f"{fix}, or use deterministic=True."
    )


def check_schedulers(trainer: Trainer) -> None:
    for config in trainer.lr_scheduler_configs:
        name = type(config.scheduler).__name__
        if config.interval == "step" and config.frequency != 1:
            raise ConfigError(
                f"{_INVARIANT} cannot hold with frequency={config.frequency} on {name}, which counts the batches of "
                "one rank. Use frequency=1 and put the period into the scheduler, as StepLR's step_size does."
            )
        if trainer.is_global_zero and (config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)):
            log.warning(
                "%s acts on %r, a metric whose rounding depends on the world size. A close call can change the "
                "learning rate on one world size and not on another, and %s then no longer holds.",
                name,
                config.monitor,
                _INVARIANT,
            )
