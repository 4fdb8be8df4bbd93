"""Joining and leaving the job, and what a process can say about itself."""

import math
import socket
import sys
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import TextIO

import torch
import torch.distributed as dist

from lightning_coll.comm.groups import groups
from lightning_coll.comm.startup import close_world, meeting_point, open_world
from lightning_coll.errors import ConfigError
from lightning_coll.process.placement import joined, read_placement
from lightning_coll.ranks import get_device, get_global_rank, get_world_size


def init(backend: str | None = None, *, timeout_s: float = 1800.0) -> AbstractContextManager[object]:
    """Connect the ranks that a launcher has started. Call it on each; ``CollStrategy`` needs no call.

    Use it in a ``with`` statement, or pair it with ``finalize``. If the ranks are connected already, that connection
    is used as it is, and the end of the ``with`` block leaves it open.

    Args:
        backend: By default ``"nccl"`` if there is a GPU, which is then made the current device, else ``"gloo"``.
        timeout_s: The limit on connecting, and on each collective of each group.
    """
    if not 0 < timeout_s < math.inf:
        raise ConfigError(f"collectives.init(timeout_s={timeout_s!r}): expected a number of seconds above 0.")
    on_exit = ExitStack()
    if groups.inherited:
        close_world()
    if dist.is_initialized():
        groups.attach()
        return on_exit
    placement = read_placement()
    if not placement.exact:
        raise ConfigError("The environment does not give this process's rank. Set RANK, LOCAL_RANK and WORLD_SIZE.")
    device = get_device()
    backend = (backend or ("nccl" if device.type == "cuda" else "gloo")).lower()
    if "nccl" not in backend:
        device = torch.device("cpu")
    elif device.type != "cuda":
        raise ConfigError(f"Rank {placement.rank} has no GPU, which backend={backend!r} needs. Use 'gloo'.")
    else:
        torch.cuda.set_device(device)
    meeting = meeting_point(placement) if placement.world_size > 1 else None
    timeout, one_host = timedelta(seconds=timeout_s), placement.local_size == placement.world_size
    open_world(backend, placement.rank, placement.world_size, meeting, device, timeout, one_host)
    joined.device = joined.device or device
    groups.attach(timeout)
    on_exit.callback(finalize)
    return on_exit


def finalize() -> None:
    """Wait for all ranks, unless an exception is being handled, and destroy every group. Safe to repeat."""
    failed = sys.exc_info()[1] is not None
    try:
        if joined.barrier is not None and dist.is_initialized() and not (failed or groups.inherited):
            groups.resolve(None).control.all_max("finalize")
    except BaseException:
        close_world(failed=True)
        raise
    close_world(failed)


def is_distributed() -> bool:
    """Whether this process is connected to other ranks."""
    return dist.is_initialized() and dist.get_world_size() > 1


def is_federated() -> bool:
    """Whether a strategy with ``grad_sync="local_sgd"`` is running, so that ranks train apart between averages."""
    return joined.federated


def get_processor_name() -> str:
    """The name of this host."""
    return socket.gethostname()


def rank_print(*values: object, sep: str = " ", file: TextIO | None = None, flush: bool = True) -> None:
    """Print from this rank, with each line tagged, in one write so that ranks do not cut into each other's lines."""
    tag = f"[rank {get_global_rank()}/{get_world_size()}]"
    file = file or sys.stdout
    file.write("".join(f"{tag} {line}\n" for line in sep.join(map(str, values)).split("\n")))
    if flush:
        file.flush()
