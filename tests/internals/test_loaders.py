"""Lightning's sampler injection."""

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_coll.strategy.internals.loaders import keep_loaders_as_given, may_shard, with_stock_sampler
from lightning_coll.strategy.patches import Patches
from tests.data.kit import Samples, Validated, rank, shuffled
from tests.harness import make_trainer, run_ranks


def test_injection_can_be_turned_off_for_a_stage_and_asked_for_by_hand():
    def run():
        trainer, loader = make_trainer(DDPStrategy(), max_steps=1), DataLoader(Samples(4))
        keep_loaders_as_given(trainer, Patches(), [RunningStage.TRAINING])
        trainer.fit(Validated(lambda: loader))
        assert type(trainer.train_dataloader.sampler) is SequentialSampler
        assert type(trainer.val_dataloaders.sampler) is DistributedSampler
        assert list(with_stock_sampler(trainer, loader, RunningStage.TRAINING).sampler) == [rank(), 2 + rank()]
        assert with_stock_sampler(trainer, shuffled(), RunningStage.TRAINING).sampler.shuffle
        assert may_shard(trainer) and not may_shard(make_trainer(use_distributed_sampler=False))

    run_ranks(run, 2)
