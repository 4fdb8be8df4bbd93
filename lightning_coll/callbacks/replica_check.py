"""Stops a run whose ranks no longer hold the same model."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from typing_extensions import override

from lightning_coll.callbacks.reporting import gather
from lightning_coll.engines.parallel.digest import checksums
from lightning_coll.engines.parallel.replicas import shared_parameters
from lightning_coll.errors import ConfigError, RankMismatchError
from lightning_coll.process import readers
from lightning_coll.process.affinity import format_cpus as format_spans
from lightning_coll.process.readers import read_argument
from lightning_coll.strategy.coll_strategy import CollStrategy

_ABSENT = "absent"
_RATE_ADVICE = (
    "A scheduler such as ReduceLROnPlateau probably reads a metric that differs by rank: log it with sync_dist=True."
)
_WEIGHT_ADVICE = (
    "Look for code that changes weights or gradients on only some ranks, or from a rank's own data or random numbers. "
    "If there is none, suspect that rank's hardware."
)


class ReplicaCheck(Callback):
    """Compare all ranks' parameters and learning rates bit for bit, and raise ``RankMismatchError`` if they differ.

    Args:
        every_n_steps: Optimizer steps between checks. There is one more at the end of training.
    """

    def __init__(self, *, every_n_steps: int = 100) -> None:
        self.every_n_steps: int = read_argument(self, "every_n_steps", every_n_steps, readers.count)
        self._checked_at = 0
        self._agreed_at: int | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
            raise ConfigError(
                f"ReplicaCheck needs the whole model on every rank, which {type(trainer.strategy).__name__} does not "
                "promise. Use CollStrategy or ddp, or remove the callback."
            )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._checked_at, self._agreed_at = trainer.global_step, None

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # With several optimizers the step count jumps, and local SGD makes a check wait for its next average.
        if trainer.global_step // self.every_n_steps > self._checked_at // self.every_n_steps:
            self._check(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._checked_at:
            self._check(trainer, pl_module)

    def _check(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.world_size == 1:
            return
        if (common := _common_weights(trainer, module)) is None:
            return
        step = self._checked_at = trainer.global_step
        rates, weights = _learning_rates(trainer), _digests(common)
        whole = hashlib.blake2b(repr((rates, weights)).encode(), digest_size=16).digest()
        if len(set(gather(trainer, "ReplicaCheck", whole))) == 1:
            self._agreed_at = step
            return
        all_rates, all_weights = zip(*gather(trainer, "ReplicaCheck's details", (rates, weights)), strict=True)
        # A wrong rate explains wrong weights, so it comes first.
        findings = [_first_difference(all_rates, show=True), _first_difference(all_weights, show=False)]
        since = "" if self._agreed_at is None else f" They last agreed at step {self._agreed_at}."
        raise RankMismatchError(
            f"Replicas differ at step {step}.{since}\n"
            + "".join(f"  {finding}\n" for finding in findings if finding)
            + (_RATE_ADVICE if findings[0] else _WEIGHT_ADVICE)
        )


def _learning_rates(trainer: Trainer) -> dict[str, str]:
    return {
        f"The learning rate of optimizer {i}, group {j}": repr(float(group["lr"]))
        for i, optimizer in enumerate(trainer.optimizers)
        for j, group in enumerate(optimizer.param_groups)
        if group.get("lr") is not None
    }


def _common_weights(trainer: Trainer, module: LightningModule) -> dict[str, Tensor] | None:
    """What all ranks must hold alike by now, or None if the check has to wait."""
    if isinstance(trainer.strategy, CollStrategy):
        core = trainer.strategy.parallel.core
        core.finish_weights()
        if core.local_sgd:
            return core.local_sgd.common_weights()
    return {name: param for param, name in shared_parameters(module).items()}


def _digests(weights: dict[str, Tensor]) -> dict[str, str]:
    sums = checksums(list(weights.values()))
    return {f"Parameter {name!r}": str(words) for name, words in zip(weights, sums, strict=True)}


def _first_difference(ranks: Sequence[dict[str, str]], show: bool) -> str | None:
    """Name the first entry on which ranks differ, and those outside the largest camp (on a tie, rank 0's)."""
    names = dict.fromkeys(name for entries in ranks for name in entries)
    differing = [name for name in names if len({entries.get(name) for entries in ranks}) > 1]
    if not differing:
        return None
    camps = defaultdict(list)
    for rank, entries in enumerate(ranks):
        camps[entries.get(differing[0], _ABSENT)].append(rank)
    usual = max(camps, key=lambda value: len(camps[value]))
    agreeing = camps.pop(usual)
    odd = [rank for camp in camps.values() for rank in camp]
    values = f" ({next(iter(camps))} against {usual})" if show else ""
    more = f", as do {len(differing) - 1} more" if len(differing) > 1 else ""
    return f"{differing[0]} differs on {_ranks(odd)} from {_ranks(agreeing)}{values}{more}."


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {format_spans(ranks)}"
