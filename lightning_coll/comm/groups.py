"""Named groups of ranks, each with a data channel and a control channel."""

import operator
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_coll.comm.backend import Communicator, forget_transfers
from lightning_coll.comm.calls import forget_turns, waiting
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.dissemination import timeout_of
from lightning_coll.comm.group import BUILT_IN, Channels, Group, definition_problem
from lightning_coll.errors import GroupError
from lightning_coll.process.eager import never_compiled
from lightning_coll.process.placement import joined, read_placement
from lightning_coll.ranks import get_device, get_global_rank, get_world_size


class GroupManager:
    """The groups of this process. There is one instance, ``collectives.groups``, which ``GroupManager()`` returns.

    Every rank, member or not, must call ``create``, ``create_groups``, ``destroy`` and ``destroy_all``, in one order.
    """

    _instance: "GroupManager | None" = None

    def __new__(cls) -> "GroupManager":
        if cls._instance is None:
            cls._instance = super().__new__(cls)
            cls._instance._start()
        return cls._instance

    def __reduce__(self) -> tuple:
        return GroupManager, ()  # a copy is the process's own manager, whose state must stay as it is

    def _start(self) -> None:
        self._groups: dict[str, Group] = {}
        self._sides: dict[str, Group] = {}
        self._default: dist.ProcessGroup | None = None
        self.timeout = dist.default_pg_timeout
        self._pid = os.getpid()
        self._inherited: list[object] = []
        self.repair: Callable[[], None] | None = None
        """Set while a failure has left the ranks out of step. Called before the next collective."""

    # Looking up: never collective

    @property
    def world(self) -> Group:
        """All ranks."""
        return self["world"]

    @property
    def host(self) -> Group:
        """The ranks of this host."""
        return self["host"]

    @property
    def leaders(self) -> Group:
        """The first rank of each host."""
        return self["leaders"]

    def find(self, name: str) -> Group | None:
        """The group of this name, or None."""
        return self._current().get(name)

    def __getitem__(self, name: str) -> Group:
        group = self.find(name)
        if group is None:
            raise GroupError(
                f"Rank {get_global_rank()} has no group named {name!r}: it was never created, or has been destroyed. "
                f"There are {', '.join(map(repr, self._groups))}. Call groups.create on every rank."
            )
        return group

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def __iter__(self) -> Iterator[Group]:
        return (self[name] for name in self.names())

    def names(self) -> list[str]:
        """The created groups, in order of creation, without the built-in ones."""
        return [name for name in self._current() if name not in BUILT_IN]

    def group_info(self) -> dict[str, list[int]]:
        """The created groups as plain data, from which ``create_groups`` rebuilds them."""
        return {group.name: list(group.ranks) for group in self}

    # Creating and destroying: on every rank

    def create(self, name: str, ranks: Iterable[int]) -> Group:
        """Create a group of these global ranks, or return it if it exists with the same members."""
        self.resolve(None)
        members = _sorted_if_integers(ranks)
        # Ranks agree first, so that each check below fails on all of them or on none.
        self.world.control.all_max(f"groups.create({name!r}, {members!r})")
        problem = definition_problem(name, members, self.world.size)
        if problem is None and name in self and list(self[name].ranks) != members:
            problem = f"it exists with the members {list(self[name].ranks)}. Destroy it first, or use another name."
        if problem is not None:
            raise GroupError(f"Rank {self.world.rank} cannot create the group {name!r} from {members!r}: {problem}")
        if name not in self:
            self._groups[name] = self._build(name, members)
        return self[name]

    def create_groups(self, info: Mapping[str, Iterable[int]]) -> list[Group]:
        """Create each group of ``{"name": [global ranks]}``, in order."""
        return [self.create(name, ranks) for name, ranks in info.items()]

    def destroy(self, group: str | Group) -> None:
        """Free a created group. Its name can be used again."""
        name = group.name if isinstance(group, Group) else group
        self._repair()
        self.world.control.all_max(f"groups.destroy({name!r})")
        if name in BUILT_IN:
            raise GroupError(f"The group {name!r} is built in, and lasts until collectives.finalize().")
        if isinstance(group, Group) and group is not self.find(name):
            raise GroupError(f"Rank {self.world.rank} cannot destroy the group {name!r}: it is destroyed already.")
        channels = self[name].release()
        if channels is not None and channels.comm is not self.world.comm:
            for process_group in (channels.comm.process_group, channels.control.process_group):
                if process_group is not None:  # None would destroy the world
                    dist.destroy_process_group(process_group)
        del self._groups[name]

    def destroy_all(self) -> None:
        """Free every created group."""
        for name in reversed(self.names()):
            self.destroy(name)

    # Following torch's default group: for this package's own use

    def resolve(self, group: str | Group | None) -> Group:
        """The group that a collective's ``group=`` argument means."""
        self._repair()
        if isinstance(group, Group):
            return group
        if group is None or group == "world":
            self.attach()  # every rank is here, so a default group that other code has made can be taken up
            return self.world
        if not isinstance(group, str):
            raise TypeError(f"group={group!r}: expected a name, or a group from groups.create.")
        return self[group]

    def side(self, name: str) -> Group:
        """The world with a data channel of its own, on which nothing queues behind gradients or weights.

        The first call is collective. Ranks must launch in one order across all channels, or NCCL can deadlock.
        """
        world = self.world
        if world.control.process_group is None:
            return world
        if name not in self._sides:
            world.control.all_max(call := f"opening the channel for {name}")
            with waiting(call, world.ranks):
                data = self._new_group(world.ranks, None)
            with suppress(RuntimeError):  # the watchdog may have lifted the limit; not every backend can
                data.set_timeout(timeout_of(world.control.process_group))
            self._sides[name] = Group(name, world.ranks, Channels(Communicator(data), world.control), world.device)
        return self._sides[name]

    def open_spare(self) -> dist.ProcessGroup:
        """A new gloo group of all ranks. They meet in the store, so it does not matter if the others are broken."""
        return self._new_group(self.world.ranks, "gloo")

    @contextmanager
    def replaced_by(self, spare: dist.ProcessGroup) -> Iterator[None]:
        """In this block ``spare`` is the world, also to ``torch.distributed``."""
        kept, default, ranks = vars(self).copy(), dist.group.WORLD, self.world.ranks
        world = Group("world", ranks, Channels(Communicator(spare), ControlChannel(ranks, spare)), torch.device("cpu"))
        self._groups, self._sides, self.repair = {**self._groups, "world": world}, {}, None
        self._default = dist.group.WORLD = spare
        try:
            yield
        finally:
            dist.group.WORLD = default
            vars(self).update(kept)

    def every_group(self) -> list[Group]:
        """The built-in groups, the created ones and the side channels."""
        return [*self._current().values(), *self._sides.values()]

    def attach(self, timeout: timedelta | None = None) -> None:
        """Build the built-in groups on torch's default group, unless that is done. The first call is collective."""
        default = dist.group.WORLD
        if default is None or default is self._default:
            return
        self.detach()
        forget_turns()
        self.timeout = timeout or timeout_of(default)
        comm = Communicator(default)
        with waiting("connecting the ranks", comm.ranks):
            control = ControlChannel(comm.ranks, self._new_group(comm.ranks, "gloo") if comm.size > 1 else None)
        on_gpu = "nccl" in dist.get_backend_config()
        device = (default.bound_device_id or get_device()) if on_gpu else torch.device("cpu")
        self._groups = {"world": Group("world", comm.ranks, Channels(comm, control), device)}
        self._default = default
        joined.barrier = self._barrier
        hosts: dict[object, list[int]] = {}
        for rank, identity in enumerate(control.gather("connecting the ranks", _host_identity())):
            hosts.setdefault(identity, []).append(rank)
        for members in hosts.values():
            if (host := self._build("host", members)).is_member:
                self._groups["host"] = host
        self._groups["leaders"] = self._build("leaders", [members[0] for members in hosts.values()])

    def detach(self) -> None:
        """Forget every group, without communicating."""
        for group in (*self._groups.values(), *self._sides.values()):
            channels = group.release()
            if self._pid != os.getpid():  # freeing a parent's group would wait for threads that were not forked
                self._inherited.append(channels)
        self._groups, self._default, self._pid, joined.barrier = {}, None, os.getpid(), None
        self._sides, self.repair = {}, None
        forget_transfers()

    @property
    def inherited(self) -> bool:
        """Whether torch's default group is that of a parent, from which this process was forked."""
        return self._pid != os.getpid() and self._default is not None and self._default is dist.group.WORLD

    @never_compiled
    def _barrier(self) -> None:
        self.resolve(None).control.all_max("barrier")

    def _repair(self) -> None:
        if self.repair is not None:
            self.repair()

    def _current(self) -> dict[str, Group]:
        if self._default is not None and self._default is dist.group.WORLD:
            return self._groups
        if dist.is_initialized() or get_world_size() > 1:
            # Acting as a lone process here would give each rank its own answer.
            raise GroupError(
                f"Rank {get_global_rank()} of {get_world_size()} is not connected to the others yet. Call "
                "collectives.init() on every rank first; under CollStrategy, wait for the `setup` hook or a later one."
            )
        if self._default is not None or not self._groups:
            self.detach()
            alone = Channels(Communicator(None), ControlChannel((0,), None))
            self._groups = {name: Group(name, (0,), alone, torch.device("cpu")) for name in BUILT_IN}
        return self._groups

    def _build(self, name: str, members: list[int]) -> Group:
        world = self.world
        if len(members) == world.size:
            return Group(name, members, world.channels(), world.device)
        with waiting(f"creating the group {name!r}", world.ranks):
            data = self._new_group(members, None)
            control = self._new_group(members, "gloo") if len(members) > 1 else None
        channels = Channels(Communicator(data), ControlChannel(members, control)) if world.rank in members else None
        return Group(name, members, channels, world.device)

    def _new_group(self, members: Iterable[int], backend: str | None) -> dist.ProcessGroup:
        # While the world is bound to a GPU, non-members split its NCCL communicator even for a gloo group, whose
        # members never join in. Unbound, a NCCL group also costs nothing until its members first use it.
        default = dist.group.WORLD
        assert default is not None
        device, default.bound_device_id = default.bound_device_id, None
        try:
            return dist.new_group(list(members), timeout=self.timeout, backend=backend)
        finally:
            default.bound_device_id = device


def _sorted_if_integers(ranks: Iterable[int]) -> Any:
    try:
        return sorted(operator.index(rank) for rank in ranks)
    except TypeError:
        return str(ranks)


def _host_identity() -> tuple[object, ...]:
    """Equal among ranks that share a kernel and a network stack, and that the launcher counts as one node."""
    identity: list[object] = [socket.gethostname(), read_placement().node]
    with suppress(OSError):  # containers and cloned machines often share a name
        identity += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return tuple(identity)


groups = GroupManager()
