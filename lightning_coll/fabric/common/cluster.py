"""Picks the cluster environment, where Lightning's own choice would hang or train each rank alone."""

import os
from typing import Any, TypeAlias

import torch
from lightning.fabric.plugins.environments import (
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
from lightning_coll.process.logs import get_logger
from lightning_coll.process.placement import MPI_LAUNCHERS, Placement, joined, read_placement

DDPStrategy: TypeAlias = Any
"""The Trainer's or Fabric's, which have the same attributes but no common base."""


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


def launched_hardware(on_cpu: bool, nodes: int) -> dict[str, int]:
    """What ``devices="auto"`` means for ``devices`` and ``num_nodes``, if a launcher has started the ranks."""
    placement = read_placement()
    per_node = placement.local_size
    # The one task of a host starts its own ranks, if it is the only one or is told which host it is.
    leads_host = placement.world_size == 1 or placement.launcher == "environment" or "NODE_RANK" in os.environ
    if not per_node or placement.launcher == "lightning":
        return {}
    if per_node == 1 and leads_host and "LOCAL_RANK" not in os.environ:
        return {}
    hosts = {"num_nodes": placement.nodes or placement.world_size // per_node} if nodes == 1 else {}
    gpus = 0 if on_cpu else torch.cuda.device_count()
    if gpus > per_node and placement.local_rank == 0:
        get_logger(__name__).warning(
            "This host shows %d GPUs, but %s has started %d rank(s) on it. The other GPUs stay idle.",
            *(gpus, placement.launcher, per_node),
        )
    return hosts if gpus == 1 else {"devices": per_node, **hosts}  # with one GPU each, adopt_own_gpu counts the ranks


def choose_environment(picked: ClusterEnvironment, nodes: int, per_node: int, forks: bool) -> ClusterEnvironment:
    """Return ``picked``, Lightning's choice, or a better one. ``forks``: the start method is not ``"popen"``."""
    kind = type(picked)
    if kind not in (LightningEnvironment, SLURMEnvironment, MPIEnvironment, TorchElasticEnvironment):
        return picked
    placement = read_placement()
    if kind is TorchElasticEnvironment and placement.local_rank == picked.local_rank() < per_node:
        # torchrun's hosts may be unequal, as when one has lost a GPU. Lightning's own check refuses that.
        is_unequal = nodes * per_node != placement.world_size
        fits = (placement.nodes, placement.local_size) == (nodes, per_node)
        return LauncherEnvironment(placement, per_node) if is_unequal and fits else picked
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
    if kind is LightningEnvironment and starts_own_ranks and by_hand and placement.node is None and placement.rank:
        return _as_node(placement, nodes, per_node)
    if not placement.exact or (kind is LightningEnvironment and starts_own_ranks and (by_hand or one_per_node)):
        return picked
    started = f"This process was started as rank {placement.rank} of {placement.world_size} ({placement.launcher})"
    if forks:
        raise ConfigError(f"{started}, so it must not start ranks of its own. Remove start_method from the strategy.")
    if placement.world_size != nodes * per_node or (placement.local_size or placement.local_rank + 1) > per_node:
        here = f", with {placement.local_size} on this host" if placement.local_size else ""
        raise ConfigError(
            f"{started}{here}, but the Trainer has devices={per_node} and num_nodes={nodes}. "
            "Set devices to the number of ranks on each host, and num_nodes to the number of hosts, or leave both "
            "out, for the Trainer to take them from the launcher."
        )
    if kind is SLURMEnvironment and placement.launcher == "srun":
        return picked
    if kind is MPIEnvironment and placement.local_size is None:  # this MPI does not say which ranks share a host
        return picked
    if by_hand and nodes == 1:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    return LauncherEnvironment(placement, per_node)


def _as_node(placement: Placement, nodes: int, per_node: int) -> ClusterEnvironment:
    """Kubeflow numbers its pods in RANK. Lightning would make each of them node 0."""
    if placement.rank >= nodes or (placement.exact and placement.world_size not in (nodes, nodes * per_node)):
        raise ConfigError(
            f"This process was started as rank {placement.rank} of {placement.world_size}, without LOCAL_RANK, but "
            f"the Trainer has devices={per_node} and num_nodes={nodes}. With one process on each host, set num_nodes "
            "to their number, and RANK or NODE_RANK to the host's index. With one for each device, set LOCAL_RANK."
        )
    os.environ["NODE_RANK"] = str(placement.rank)
    return LightningEnvironment()


def adopt_own_gpu(ddp: DDPStrategy, forks: bool) -> None:
    """Where a launcher shows each task one GPU, every local rank's device is its own ``cuda:0``."""
    environment = ddp.cluster_environment
    assert ddp.parallel_devices is not None and environment is not None
    if ddp.parallel_devices != [torch.device("cuda", 0)] or torch.cuda.device_count() != 1:
        return
    placement = read_placement()
    from_outside = environment.creates_processes_externally or placement.launcher in ("srun", *MPI_LAUNCHERS)
    ranks = placement.local_size or placement.world_size // ddp.num_nodes
    if from_outside and not forks and ranks * ddp.num_nodes == placement.world_size:
        ddp.parallel_devices = ddp.parallel_devices * ranks  # Lightning counts a node's ranks by this
        ddp.launcher.num_processes = ranks
        ddp.set_world_ranks()
        if ranks > 1 and placement.launcher == "srun" and placement.rank == 0:
            get_logger(__name__).warning(
                "Each task sees one GPU. If Slurm hides the others from it, NCCL cannot use NVLink, and fails or "
                "is slower. Ask for --gpus-per-node in place of --gpus-per-task, or add "
                "--gres-flags=allow-task-sharing."
            )
