"""This process's rank: the process group's once it exists, else the launcher's. ``ranks`` makes these public."""

import torch.distributed as dist

from lightning_coll.process.placement import joined, read_placement


def get_global_rank() -> int:
    """This process's index in the whole job."""
    return dist.get_rank() if dist.is_initialized() else read_placement().rank


def get_local_rank() -> int:
    """This process's index among the ranks of its host."""
    return read_placement().local_rank if joined.local_rank is None else joined.local_rank


def get_world_size() -> int:
    """The number of ranks in the job."""
    return dist.get_world_size() if dist.is_initialized() else read_placement().world_size
