import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_only

from lightning_coll.fabric.common.cluster import LauncherEnvironment
from lightning_coll.process.placement import Placement
from lightning_coll.strategy.lightning_subclasses import replace_environment
from tests.collectives.helpers import QUIET, set_launch_variables
from tests.harness import run_ranks


def test_the_launcher_and_the_rank_follow_a_replaced_environment():
    def replace():
        set_launch_variables()
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", **QUIET)
        environment = LauncherEnvironment(Placement("openmpi", 1, 2, 1), 2)
        replace_environment(trainer.strategy, environment)
        return trainer.strategy.launcher.cluster_environment is environment, trainer.global_rank, rank_zero_only.rank

    assert run_ranks(replace, 1) == [(True, 1, 1)]
