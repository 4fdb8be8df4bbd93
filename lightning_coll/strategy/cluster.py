"""Picks the cluster environment, where Lightning's own choice would hang or train each rank alone."""

import os

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from typing_extensions import override

from lightning_coll.comm.groups import groups
from lightning_coll.comm.startup import meeting_point
from lightning_coll.errors import ConfigError
from lightning_coll.local.placement import Placement, joined, read_placement


class LauncherEnvironment(ClusterEnvironment):
    """Ranks that an outside launcher has started, as ``lightning_coll.ranks`` reads them."""

    def __init__(self, placement: Placement, ranks_per_node: int) -> None:
        self._placement = placement
        self._ranks_per_node = ranks_per_node

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @property
    @override
    def main_address(self) -> str:
        return meeting_point(self._placement)[0]

    @property
    @override
    def main_port(self) -> int:
        return meeting_point(self._placement)[1]

    @staticmethod
    @override
    def detect() -> bool:
        return False

    @override
    def world_size(self) -> int:
        return self._placement.world_size

    @override
    def set_world_size(self, size: int) -> None:
        """The launcher has decided."""

    @override
    def global_rank(self) -> int:
        return self._placement.rank

    @override
    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided."""

    @override
    def local_rank(self) -> int:
        return self._placement.local_rank

    @override
    def node_rank(self) -> int:
        if self._placement.node is not None:
            return self._placement.node
        if joined.barrier is not None and groups.leaders.size * self._ranks_per_node == self.world_size():
            return groups.leaders.ranks.index(groups.host.ranks[0])
        # MPI gives no index. This one is exact if ranks fill one host after another, and never gives two first ranks.
        return -((self.local_rank() - self.global_rank()) // self._ranks_per_node)


def choose_environment(picked: ClusterEnvironment, nodes: int, per_node: int, forks: bool) -> ClusterEnvironment:
    """Return ``picked``, Lightning's choice, or a better one. ``forks``: the start method is not ``"popen"``."""
    kind = type(picked)
    if kind not in (LightningEnvironment, SLURMEnvironment, MPIEnvironment, TorchElasticEnvironment):
        return picked
    placement = read_placement()
    if kind is TorchElasticEnvironment and placement.local_rank == picked.local_rank() < per_node:
        return picked
    if kind is LightningEnvironment and placement.launcher == "srun" and SLURMEnvironment.detect():
        return picked  # Lightning would not have picked it: the user passed it as a plugin
    # Lightning starts no ranks if it finds LOCAL_RANK, so a job of one must then fit the Trainer too.
    too_few = placement.launcher == "environment" and "LOCAL_RANK" in os.environ and nodes * per_node > 1 and not forks
    if placement.launcher == "lightning" or (placement.world_size == 1 and not too_few):
        if kind is not SLURMEnvironment or (picked.world_size() == nodes * per_node == 1):
            return picked
        if nodes > 1 and "NODE_RANK" not in os.environ:
            raise ConfigError(
                f"The Trainer has num_nodes={nodes}, but Slurm has started this one process only. "
                f"Start the script with `srun --nodes={nodes} --ntasks-per-node={per_node}`."
            )
        return LightningEnvironment()
    by_hand = placement.launcher in ("environment", "torchrun")
    starts_own_ranks = "LOCAL_RANK" not in os.environ and (per_node > 1 or forks)
    one_per_node = "NODE_RANK" in os.environ and placement.world_size == nodes
    if not placement.exact or (kind is LightningEnvironment and starts_own_ranks and (by_hand or one_per_node)):
        return picked
    started = f"This process was started as rank {placement.rank} of {placement.world_size} ({placement.launcher})"
    if forks:
        raise ConfigError(f"{started}, so it must not start ranks of its own. Remove start_method from the strategy.")
    if placement.world_size != nodes * per_node or (placement.local_size or placement.local_rank + 1) > per_node:
        here = f", with {placement.local_size} on this host" if placement.local_size else ""
        raise ConfigError(
            f"{started}{here}, but the Trainer has devices={per_node} and num_nodes={nodes}. "
            "Set devices to the number of ranks on each host, and num_nodes to the number of hosts."
        )
    if kind is SLURMEnvironment and placement.launcher == "srun":
        return picked
    if kind is MPIEnvironment and placement.local_size is None:  # this MPI does not say which ranks share a host
        return picked
    if by_hand and nodes == 1:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    return LauncherEnvironment(placement, per_node)
