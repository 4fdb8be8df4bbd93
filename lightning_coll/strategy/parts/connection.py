"""The process group and the named groups."""

from collections.abc import Callable

import torch.distributed as dist

from lightning_coll.comm.backend import Wire
from lightning_coll.comm.control import ControlChannel
from lightning_coll.strategy.parts.part import Part


class Connection(Part):
    """The process group and the named groups."""

    control: ControlChannel
    wire: Wire

    def connect(self, init_process_group: Callable[[], None]) -> None:
        init_process_group()
        self.wire = Wire(dist.group.WORLD)
        self.control = ControlChannel(self.wire.ranks, dist.new_group(backend="gloo"))
