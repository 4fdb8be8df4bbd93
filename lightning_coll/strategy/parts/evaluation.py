"""Each evaluation sample counts once, and ranks with different amounts of data stay in step."""

from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, IterableDataset

from lightning_coll.engines.data.loader_copy import can_copy, index_sampler, with_index_sampler
from lightning_coll.engines.evaluation.lockstep import Lockstep
from lightning_coll.engines.evaluation.shares import Share, can_unpad, sharding_sampler
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.internals import evaluation_loops as lightning
from lightning_coll.strategy.internals.loaders import may_shard
from lightning_coll.strategy.internals.logged_values import unsynced_totals
from lightning_coll.strategy.internals.metric_states import UnevenStates, forget_result, metrics_of
from lightning_coll.strategy.parts.part import Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)


class Evaluation(Part):
    """Replaces Lightning's padded sampler in validation, test and prediction."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._rounds: Lockstep | None = None
        self._uneven_states = UnevenStates()
        self._said_idle = False

    @property
    def place(self) -> str:
        """Where this rank says it is at the end of a round, should the others be in another call."""
        if self._rounds is None:
            return "the end of a step that takes dataloader_iter (it needs equal batch counts: set exact_eval=False)"
        if self._rounds.idle:
            return (
                "no evaluation batch left (the data do not go round evenly, so a collective in the step cannot meet: "
                "move it to the epoch's end, raise the batch size, or pad with exact_eval=False)"
            )
        return "the end of the evaluation batch"

    @property
    def in_step(self) -> bool:
        """Whether all ranks go through the same rounds, each of which starts with a vote."""
        return self._rounds is not None

    def before_setup(self) -> None:
        trainer, patches = self.trainer, self.strategy.patches
        if self.options.exact_eval:
            lightning.replace_sharding(trainer, patches, self._shard)
            lightning.before_each_pass(trainer, patches, self._agree_on_order)
        lightning.never_skip_alone(trainer, patches, self._on_any_rank)
        lightning.run_in_rounds(trainer, patches, self._start_rounds, self._end_of_loader)

    def find_metrics(self) -> None:
        """Let the torchmetrics objects take unequal shares. Hooks may add new ones at any time."""
        for metric in self._metrics():
            self._uneven_states.allow(metric)

    after_setup = find_metrics

    def on_evaluation_end(self) -> None:
        self._rounds = None

    def teardown(self) -> None:
        self._rounds = None
        self._uneven_states.undo()

    # Sharding

    def _shard(self, loader: Any, stage: RunningStage) -> DataLoader | None:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        if (earlier := _share_of(loader)) is not None:  # Lightning writes our copies into the user's CombinedLoader
            loader = earlier.whole_loader
        rank, world = self.strategy.global_rank, self.strategy.world_size
        sharder = sharding_sampler(loader)
        if sharder is None and not may_shard(self.trainer):
            return None
        if not can_copy(loader) or (sharder is not None and not can_unpad(loader, rank, world)):
            self._warn_if_inexact(loader, sharder, stage)
            return None if sharder is None or sharder is loader.sampler else loader
        predicting = stage == RunningStage.PREDICTING
        limit = getattr(self.trainer, f"limit_{stage.dataloader_prefix}_batches")
        share = Share(loader, rank, world, keep_last=predicting, limit=limit if isinstance(limit, int) else None)
        share.check_sizes(self.strategy.control)
        records = predicting and loader.batch_sampler is not None
        return with_index_sampler(loader, lightning.record_batch_indices(share) if records else share)

    def _warn_if_inexact(self, loader: DataLoader, sharder: Any, stage: RunningStage) -> None:
        world, samples = self.strategy.world_size, sized_len(loader.dataset)
        if sharder is None or sharder is loader.batch_sampler:
            exact = not samples or samples % world == 0
        else:
            counts = self.strategy.control.gather("the size of the evaluation data", sized_len(sharder) or 0)
            exact = sum(counts) == samples
        if exact or not self.strategy.is_global_zero:
            return
        cause = f"is a {type(loader).__name__} that starts iterating in its constructor"
        log.warning(
            "exact_eval does not cover the %s_dataloader, which %s. On %d ranks, some of its %s samples may count "
            "twice or not at all. A plain DataLoader over the whole dataset is dealt out exactly.",
            stage.dataloader_prefix,
            cause if sharder is None else f"has a {type(sharder).__name__} that splits the data itself",
            world,
            samples,
        )

    def _agree_on_order(self, loaders: list[Any], cycled: bool) -> None:
        for share in map(_share_of, loaders):
            if share is not None:
                lightning.set_sampler_epoch(share.whole_loader, self.trainer.current_epoch)
                share.agree(self.strategy.control, cycled)

    # Staying in step

    def _on_any_rank(self, has_batches: bool) -> bool:
        return bool(self.strategy.control.vote("setting up the evaluation data", [has_batches])[0])

    def _start_rounds(self, fetcher: Any) -> Lockstep:
        self._rounds = Lockstep(fetcher, self.strategy.control)
        return self._rounds

    def _end_of_loader(self) -> None:
        self.find_metrics()
        if self._rounds is not None and self._rounds.some_rank_sat_out:
            for metric in self._metrics():
                forget_result(metric)
            self._stand_in_for_idle_ranks(self._rounds)

    def _stand_in_for_idle_ranks(self, rounds: Lockstep) -> None:
        """Monitors need their key on every rank, and a rank without a batch has not logged it."""
        own = unsynced_totals(self.trainer)
        by_rank = self.strategy.control.gather("the end of the evaluation data", (rounds.has_sat_out, own))
        for _, totals in reversed(by_rank if rounds.has_sat_out else []):
            lacking = {name: value.to(self.strategy.root_device) for name, value in totals.items() if name not in own}
            self.trainer.callback_metrics.update(lacking)
        if not self._said_idle:
            self._said_idle = True
            log.info(
                "An evaluation loader has no batch for rank %s, whose epoch hooks run though no step has. "
                "If they need one, pad with exact_eval=False.",
                ", ".join(str(rank) for rank, (sat_out, _) in enumerate(by_rank) if sat_out),
            )

    def _metrics(self) -> list[Any]:
        return list(metrics_of([self.trainer.lightning_module, *self.trainer.callbacks]))  # type: ignore[attr-defined]


def _share_of(loader: object) -> Share | None:
    sampler = lightning.unwrap_sampler(index_sampler(loader)) if isinstance(loader, DataLoader) else None
    return sampler if isinstance(sampler, Share) else None
