"""Where this process stands in its job, as its launcher's environment variables tell it. No torch is imported."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from lightning_coll.errors import ConfigError

if TYPE_CHECKING:
    import torch

LAYOUT_VARIABLE = "LIGHTNING_COLL_LAYOUT"
"""``NODES RANKS_PER_NODE PID``. The strategy sets it, as Lightning's launchers leave out what gives the global rank."""


class Placement(NamedTuple):
    """One process's place in a job."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int
    local_size: int | None = None
    """The number of ranks on this host, where the launcher gives it."""
    node: int | None = None
    """The host's index, where the launcher gives one."""
    exact: bool = True
    """False where ``rank`` and ``world_size`` are only lower bounds."""
    nodes: int | None = None
    """The number of hosts, where the launcher gives it."""


@dataclass
class Joined:
    """What the environment does not tell, and this process learns as it joins its job."""

    device: "torch.device | None" = None
    trainer_devices: "Sequence[torch.device]" = ()
    """The latest Trainer's devices on this host, which are known before one is bound."""
    local_rank: int | None = None
    barrier: Callable[[], object] | None = None
    """The world's barrier, for as long as the groups exist."""
    federated: bool = False


joined = Joined()

# Each launcher's variables for the rank, the world size, the local rank and the local size.
_MPI_VARIABLES = {
    "openmpi": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mvapich": tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
MPI_LAUNCHERS = tuple(_MPI_VARIABLES)


def read_placement() -> Placement:
    """Read the environment. Where launchers are nested, the one that can only be the inner one wins."""
    if "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ:
        return _torchrun()
    layout = _layout()
    if layout and "LOCAL_RANK" in os.environ:
        return _lightning(layout)
    if "RANK" in os.environ:
        return _by_hand()
    outside = read_mpi_or_slurm()
    if outside and outside.world_size > 1:
        return outside
    if layout or "LOCAL_RANK" in os.environ or integer("NODE_RANK") or (integer("WORLD_SIZE") or 1) > 1:
        return _lightning(layout)
    return outside or Placement("none", 0, 1, 0, 1)


def export_layout(nodes: int, per_node: int) -> None:
    """Tell this process, and the ranks that Lightning starts from it, the shape of the job."""
    os.environ[LAYOUT_VARIABLE] = f"{nodes} {per_node} {os.getpid()}"


def read_mpi_or_slurm() -> Placement | None:
    """The place that ``mpirun`` or ``srun`` gave this process, if one of them started it."""
    if "PMI_LOCAL_RANK" in os.environ and "PMI_RANK" in os.environ and not in_slurm_step():  # Cray's PALS
        return _read("mpich", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
    for launcher, names in _MPI_VARIABLES.items():
        # srun's PMI plugin sets PMI_RANK too, but not the local rank.
        if names[0] in os.environ and (names[2] in os.environ or not in_slurm_step()):
            return _read(launcher, *names)
    if in_slurm_step():
        size_name = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
        placement, node = _read("srun", "SLURM_PROCID", size_name, "SLURM_LOCALID"), integer("SLURM_NODEID")
        return placement._replace(node=node, local_size=_slurm_local_size(node or 0))
    return None


def in_slurm_step() -> bool:
    """Whether ``srun`` started this process. The shells of ``sbatch`` and ``salloc`` have most of its variables too."""
    if "SLURM_PTY_PORT" in os.environ and integer("SLURM_TASK_PID") != os.getpid() and _has_terminal():
        return False  # typed into the shell of `srun --pty`, whose other tasks never run it
    # Slurm numbers its own steps, such as the interactive shell, from the top of the 32-bit range.
    step = os.environ.get("SLURM_STEP_ID")
    return "SLURM_STEP_NUM_TASKS" in os.environ if step is None else step.isdecimal() and int(step) < 0xFFFFFFF0


def integer(name: str, least: int = 0, below: int | None = None) -> int | None:
    """The value of an environment variable, or None if it is not set."""
    text = os.environ.get(name)
    if text is None:
        return None
    if not text.strip().isdecimal() or int(text) < least or (below is not None and int(text) >= below):
        bounds = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise ConfigError(f"The environment variable {name}={text!r} must be an integer {bounds}. Correct or unset it.")
    return int(text)


def _read(launcher: str, rank_name: str, size_name: str, local_name: str, local_size_name: str = "") -> Placement:
    rank, size = integer(rank_name), integer(size_name, least=1)
    if rank is None or size is None:
        raise ConfigError(f"Only one of the environment variables {rank_name} and {size_name} is set. Set both.")
    for name in (rank_name, local_name):
        if (integer(name) or 0) >= size:
            raise ConfigError(f"The environment variable {name}={os.environ[name]} must be below {size_name}={size}.")
    local_rank = integer(local_name if local_name in os.environ else "LOCAL_RANK") or 0
    return Placement(launcher, rank, size, local_rank, integer(local_size_name, least=1) if local_size_name else None)


def _slurm_local_size(node: int) -> int | None:
    """Read a list such as ``4(x2),3``."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in entries for _ in range(int(repeats or 1))]
    return counts[node] if node < len(counts) else None


def _torchrun() -> Placement:
    placement = _read("torchrun", *_TORCH_VARIABLES)
    placement = placement._replace(node=integer("GROUP_RANK"), nodes=integer("GROUP_WORLD_SIZE"))
    # --virtual-local-rank gives each worker LOCAL_RANK=0 and one GPU. On equal hosts, the rank tells the true value.
    per_node, visible = placement.local_size or 1, os.environ.get("CUDA_VISIBLE_DEVICES")
    equal_hosts = per_node * (placement.nodes or 0) == placement.world_size
    if placement.local_rank == 0 and visible and "," not in visible and equal_hosts:
        return placement._replace(local_rank=placement.rank % per_node)
    return placement


def _by_hand() -> Placement:
    if "WORLD_SIZE" not in os.environ:  # Lightning deletes it after each run
        rank = integer("RANK") or 0
        return Placement("environment", rank, rank + 1, integer("LOCAL_RANK") or 0, node=_node(), exact=False)
    placement = _read("environment", *_TORCH_VARIABLES)._replace(node=_node())
    outside = None if "LOCAL_RANK" in os.environ else read_mpi_or_slurm()  # as in RANK=$SLURM_PROCID
    return placement._replace(local_rank=outside.local_rank, local_size=outside.local_size) if outside else placement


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
    return Placement("lightning", rank, size or rank + 1, local_rank, per_node, node, exact)


def _node() -> int | None:
    return integer("NODE_RANK" if "NODE_RANK" in os.environ else "GROUP_RANK")


def _layout() -> tuple[int, int] | None:
    text = os.environ.get(LAYOUT_VARIABLE)
    if text is None:
        return None
    if not re.fullmatch(r"\d+ \d+ \d+", text):
        raise ConfigError(f"The environment variable {LAYOUT_VARIABLE}={text!r} is set by CollStrategy. Unset it.")
    nodes, per_node, pid = map(int, text.split())
    # Any child process inherits the variable. Only those that Lightning has started are ranks of this job.
    is_rank = "LOCAL_RANK" in os.environ and integer("WORLD_SIZE") in (None, nodes * per_node)
    return (nodes, per_node) if is_rank or pid == os.getpid() else None


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
