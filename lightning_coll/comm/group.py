"""One named group of ranks, and the rules for its members."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.errors import GroupError
from lightning_coll.ranks import get_global_rank

BUILT_IN = ("world", "host", "leaders")


class Channels(NamedTuple):
    comm: Communicator
    control: ControlChannel


class Group:
    """Some of the job's ranks. Every rank holds this object; only members can communicate through it."""

    def __init__(self, name: str, ranks: Iterable[int], channels: Channels | None, device: torch.device) -> None:
        self.name = name
        self.ranks = tuple(ranks)
        """The members' global ranks, ascending. This is also their order within the group."""
        self.size = len(self.ranks)
        self.is_member = channels is not None
        self.device = device
        """Where the backend needs its buffers."""
        self._channels = channels
        self._destroyed = False
        self._pid = os.getpid()

    def __repr__(self) -> str:
        return f"Group({self.name!r}, {list(self.ranks)})"

    def __deepcopy__(self, memo: object) -> "Group":
        return self  # it stands for a connection, which a copied module must share

    def __contains__(self, global_rank: int) -> bool:
        return global_rank in self.ranks

    @property
    def rank(self) -> int:
        """This process's rank within the group."""
        return self.comm.rank

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The group to pass to ``torch.distributed``. None in a lone process that has not called ``init``."""
        return self.comm.process_group

    @property
    def comm(self) -> Communicator:
        return self.channels().comm

    @property
    def control(self) -> ControlChannel:
        return self.channels().control

    def channels(self) -> Channels:
        """Both channels, or an error that says why this process cannot use them."""
        if self._destroyed:
            problem = "which has been destroyed. Create it again on every rank."
        elif self._channels is None:
            problem = f"whose members are {list(self.ranks)}. Guard the call with `if group.is_member:`."
        elif self._pid != os.getpid() and self.size > 1:
            problem = "from a forked process, such as a DataLoader worker. Only the rank's own process can communicate."
        else:
            return self._channels
        raise GroupError(f"Rank {get_global_rank()} used the group {self.name!r}, {problem}")

    def release(self) -> Channels | None:
        """Mark the group as destroyed, and give up its channels."""
        channels, self._channels, self._destroyed = self._channels, None, True
        return channels


def definition_problem(name: object, members: object, world_size: int) -> str | None:
    """What is wrong with a group of this name and this list of ranks, if anything."""
    if not isinstance(name, str) or not name or name in BUILT_IN:
        return f"the name must be a string other than {', '.join(map(repr, BUILT_IN))}, which are built in."
    if not isinstance(members, list) or not members:
        return "list at least one global rank, as integers."
    if len(set(members)) != len(members):
        return "a rank is repeated. List each once."
    if min(members) < 0 or max(members) >= world_size:
        return f"a rank is out of range. This job has ranks 0 to {world_size - 1}."
    return None


def describe(name: str, group: Group, *details: str) -> str:
    """The text that members compare, and that errors and hang reports show."""
    arguments = ", ".join(details if group.name == "world" else (*details, f"group={group.name!r}"))
    return f"{name}({arguments})" if arguments else name


def not_a_member(root: object, group: Group) -> GroupError:
    return GroupError(f"root={root!r} is not in the group {group.name!r}. Give one of the global ranks {group.ranks}.")
