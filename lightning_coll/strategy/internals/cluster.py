"""Changes a strategy's cluster environment after Lightning has built its launcher around the old one."""

from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy


def replace_environment(strategy: DDPStrategy, environment: ClusterEnvironment) -> None:
    strategy.cluster_environment = environment
    strategy.set_world_ranks()
    DDPStrategy._configure_launcher(strategy)
