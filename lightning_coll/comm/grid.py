"""The world as a grid of hosts and of places on them, for exchanges that spare the network."""

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_coll.comm.backend import Communicator, Transfer
from lightning_coll.comm.groups import groups

_CALL = "layout of the hosts"


class Grid(Communicator):
    """The world's data channel, where every host has as many consecutive ranks as this ``host``."""

    def __init__(self, world: Communicator, host: Communicator) -> None:
        super().__init__(world.process_group)
        self.host = host

    def all_to_all_by_host(self, received: Tensor, flat: Tensor, label: str) -> Transfer:
        """As ``all_to_all``, with one slice per host: each rank trades with those that have its place on theirs."""
        group, hosts, sizes = self.process_group, self.size // self.host.size, [0] * self.size
        sizes[self.host.rank :: self.host.size] = [flat.numel() // hosts] * hosts
        return self._start(label, flat, 1, lambda: [dist.all_to_all_single(received, flat, sizes, sizes, group, True)])


def find_grid(comm: Communicator) -> Grid | None:
    """Given the world's ``comm``: its grid, if there are several hosts with several ranks each. Collective."""
    if comm.is_gloo:
        return None
    world, host = groups.world, groups.host
    first = world.rank - world.rank % host.size
    is_odd = host.ranks != tuple(range(first, first + host.size))
    any_is_odd, most, negated_fewest = world.control.all_max(_CALL, [is_odd, host.size, -host.size])
    if any_is_odd or not 1 < most == -negated_fewest < world.size:
        return None
    # NCCL connects at the first use, and blocks until all have come. In backward, a peer may be waiting elsewhere.
    host.comm.all_reduce(torch.zeros(1, device=host.device), _CALL).wait()
    return Grid(comm, host.comm)
