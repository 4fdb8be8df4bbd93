"""Who this process is, before and after the ranks connect, under any launcher. A lone process is rank 0 of 1."""

import functools
import logging
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from lightning_coll.process.logs import get_logger
from lightning_coll.process.placement import in_slurm_step, integer, joined, read_placement
from lightning_coll.process.rank import get_global_rank, get_local_rank, get_world_size

__all__ = [
    "barrier_if_distributed",
    "dist_info",
    "get_device",
    "get_global_rank",
    "get_local_rank",
    "get_master_addr",
    "get_master_port",
    "get_world_size",
    "local_rank0",
    "rank0",
    "rank0_log",
    "rank0_print",
    "rank0_wrapper",
]

P = ParamSpec("P")
R = TypeVar("R")


class DistInfo(NamedTuple):
    """What ``dist_info`` returns."""

    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    launcher: str
    backend: str | None
    """None until the ranks have connected."""
    master_addr: str | None
    master_port: int | None


def get_device() -> torch.device:
    """The device that this rank is bound to. Until then: the Trainer's, the GPU at its local rank, or the CPU."""
    if joined.device is not None:
        return joined.device
    if joined.trainer_devices:
        return joined.trainer_devices[get_local_rank() % len(joined.trainer_devices)]
    count = torch.cuda.device_count()
    if count == 0:
        return torch.device("cpu")
    if torch.cuda.is_initialized() and (dist.is_initialized() or torch.cuda.current_device() != 0):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", get_local_rank() % count)  # a launcher may show each rank its own GPU only


def get_master_addr() -> str | None:
    """The host at which the ranks meet, or None while that is not settled."""
    if address := os.environ.get("MASTER_ADDR"):
        return address
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if nodes and in_slurm_step():  # the first of a list such as "gpu[07-09,12],login1"
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    return None


def get_master_port() -> int | None:
    """The port at which the ranks meet, or None while that is not settled."""
    port = integer("MASTER_PORT", least=1, below=2**16)
    if port is None and in_slurm_step() and (job := integer("SLURM_JOB_ID")) is not None:
        return 15000 + job % 10000  # as Lightning picks it
    return port


def rank0() -> bool:
    """Whether this is the first rank of the job."""
    return get_global_rank() == 0


def local_rank0() -> bool:
    """Whether this is the first rank of its host."""
    return get_local_rank() == 0


def rank0_wrapper(function: Callable[P, R]) -> Callable[P, R | None]:
    """Decorate ``function`` to run on rank 0 only, and to return None elsewhere. The rank is read at each call."""

    @functools.wraps(function)
    def on_rank0(*args: P.args, **kwargs: P.kwargs) -> R | None:
        return function(*args, **kwargs) if rank0() else None

    return on_rank0


def rank0_print(*values: object, **options: Any) -> None:
    """``print`` on rank 0 only."""
    if rank0():
        print(*values, **options)


def rank0_log(message: object, *args: object, level: int = logging.INFO, logger: logging.Logger | None = None) -> None:
    """Log on rank 0 only, by default to this package's logger."""
    if rank0():
        (logger or get_logger()).log(level, message, *args, stacklevel=2)


def barrier_if_distributed() -> None:
    """Wait for all ranks if they have connected; otherwise return at once."""
    if not dist.is_initialized():
        return
    if joined.barrier is not None:
        joined.barrier()
    else:
        device = get_device()
        dist.barrier(
            device_ids=[device.index] if device.type == "cuda" and "nccl" in dist.get_backend_config() else None
        )


def dist_info() -> DistInfo:
    """Everything above in one named tuple."""
    return DistInfo(
        rank=get_global_rank(),
        local_rank=get_local_rank(),
        world_size=get_world_size(),
        device=get_device(),
        launcher=read_placement().launcher,
        backend=str(dist.get_backend()) if dist.is_initialized() else None,
        master_addr=get_master_addr(),
        master_port=get_master_port(),
    )
