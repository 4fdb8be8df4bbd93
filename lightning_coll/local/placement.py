"""Where this process stands in its job, as its launcher's environment variables tell it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from lightning_coll.errors import ConfigError

if TYPE_CHECKING:
    import torch

LAYOUT_VARIABLE = "LIGHTNING_COLL_LAYOUT"
"""``NODESxRANKS_PER_NODE``. The strategy sets it, as Lightning's launchers leave out what gives the global rank."""


class Placement(NamedTuple):
    """One process's place in a job."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int
    node: int | None = None
    """The host's index, where the launcher gives one."""
    exact: bool = True
    """False where ``rank`` and ``world_size`` are only lower bounds."""


@dataclass
class Joined:
    """What is known only once this process has joined its job."""

    device: "torch.device | None" = None
    barrier: Callable[[], object] | None = None


joined = Joined()

# Each launcher's variables for the rank, the world size and the local rank.
_MPI_VARIABLES = {
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mvapich": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
}
MPI_LAUNCHERS = tuple(_MPI_VARIABLES)


def read_placement() -> Placement:
    """Read the environment. Where launchers are nested, the one that can only be the inner one wins."""
    if "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ:
        return _read("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK")
    layout = _layout()
    if layout and "LOCAL_RANK" in os.environ and integer("WORLD_SIZE") in (None, layout[0] * layout[1]):
        return _lightning(layout)
    if "RANK" in os.environ:
        return _by_hand()
    outside = read_mpi_or_slurm()
    if outside and outside.world_size > 1:
        return outside
    if layout or "LOCAL_RANK" in os.environ or integer("NODE_RANK") or (integer("WORLD_SIZE") or 1) > 1:
        return _lightning(layout)
    return outside or Placement("none", 0, 1, 0)


def read_mpi_or_slurm() -> Placement | None:
    """The place that ``mpirun`` or ``srun`` gave this process, if one of them started it."""
    for launcher, names in _MPI_VARIABLES.items():
        # srun's PMI plugin sets PMI_RANK too, but not the local rank.
        if names[0] in os.environ and (names[2] in os.environ or not in_slurm_step()):
            return _read(launcher, *names)
    if in_slurm_step():
        return _read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
    return None


def in_slurm_step() -> bool:
    """Whether ``srun`` started this process. The shells of ``sbatch`` and ``salloc`` have most of its variables too."""
    # Slurm numbers its own steps, such as the interactive shell, from the top of the 32-bit range.
    return "SLURM_STEP_NUM_TASKS" in os.environ and (integer("SLURM_STEP_ID") or 0) < 0xFFFFFFF0


def integer(name: str, least: int = 0, below: int | None = None) -> int | None:
    """The value of an environment variable, or None if it is not set."""
    text = os.environ.get(name)
    if text is None:
        return None
    if not text.strip().isdecimal() or int(text) < least or (below is not None and int(text) >= below):
        bounds = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise ConfigError(f"The environment variable {name}={text!r} must be an integer {bounds}. Correct or unset it.")
    return int(text)


def _read(launcher: str, rank_name: str, size_name: str, local_name: str, node_name: str | None = None) -> Placement:
    rank, size = integer(rank_name), integer(size_name, least=1)
    if rank is None or size is None:
        raise ConfigError(f"Only one of the environment variables {rank_name} and {size_name} is set. Set both.")
    for name in (rank_name, local_name):
        if (integer(name) or 0) >= size:
            raise ConfigError(f"The environment variable {name}={os.environ[name]} must be below {size_name}={size}.")
    return Placement(launcher, rank, size, integer(local_name) or 0, integer(node_name) if node_name else None)


def _by_hand() -> Placement:
    if "WORLD_SIZE" not in os.environ:  # Lightning deletes it after each run
        rank = integer("RANK") or 0
        return Placement("environment", rank, rank + 1, integer("LOCAL_RANK") or 0, _node(), exact=False)
    placement = _read("environment", "RANK", "WORLD_SIZE", "LOCAL_RANK")._replace(node=_node())
    outside = None if "LOCAL_RANK" in os.environ else read_mpi_or_slurm()  # as in RANK=$SLURM_PROCID
    return placement._replace(local_rank=outside.local_rank) if outside else placement


def _lightning(layout: tuple[int, int] | None) -> Placement:
    node, local_rank = _node() or 0, integer("LOCAL_RANK") or 0
    size = layout[0] * layout[1] if layout else integer("WORLD_SIZE", least=1)
    per_node = layout[1] if layout else integer("LOCAL_WORLD_SIZE", least=1)
    rank = node * (per_node or local_rank + 1) + local_rank
    if size is not None and rank >= size:
        raise ConfigError(
            f"The environment variables NODE_RANK={node} and LOCAL_RANK={local_rank} do not fit a job of {size} "
            "rank(s). Correct them, WORLD_SIZE, or the Trainer's devices and num_nodes."
        )
    exact = size is not None and (node == 0 or per_node is not None or size == node + 1)
    return Placement("lightning", rank, size or rank + 1, local_rank, node, exact)


def _node() -> int | None:
    return integer("NODE_RANK" if "NODE_RANK" in os.environ else "GROUP_RANK")


def _layout() -> tuple[int, int] | None:
    text = os.environ.get(LAYOUT_VARIABLE)
    if text is None:
        return None
    nodes, _, per_node = text.partition("x")
    if not (nodes.isdecimal() and per_node.isdecimal()):
        raise ConfigError(f"The environment variable {LAYOUT_VARIABLE}={text!r} is set by CollStrategy. Unset it.")
    return int(nodes), int(per_node)
