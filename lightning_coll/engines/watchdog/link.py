"""What connects one rank's watchdog to the others. It lasts as long as the process group, and has no thread."""

import os
import secrets
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from lightning_coll.comm import calls
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.watchdog.beats import Beat, pack_ranks
from lightning_coll.engines.watchdog.board import Board
from lightning_coll.engines.watchdog.processes import Process

_PROBE_TAG = 2  # nobody ever sends it

_links: list["Link"] = []
"""The last is current. Those before it were inherited through a fork, and are not this process's to close."""


def current_link() -> "Link | None":
    """The link of torch's default group, if this very process has opened one."""
    link = _links[-1] if _links else None
    return link if link and link.pid == os.getpid() and link.world() is dist.group.WORLD is not None else None


class Link:
    """Opening it is collective."""

    def __init__(self, control: ControlChannel) -> None:
        world = dist.group.WORLD
        assert world is not None
        self.world = weakref.ref(world)
        self.pid = os.getpid()
        self.rank, self.size = world.rank(), world.size()
        self._control = control
        self._probes: list[dist.Work] = []
        self.runs = 0
        self.last_beat: Beat | None = None
        self.beat_now: Callable[[], None] | None = None
        """Set while a watchdog runs."""

        store = dist.distributed_c10d._get_default_store()  # a group written in Python has none of its own
        self.job = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        if self.rank == 0:
            self.board = Board(store, self.job, self.rank, self.size)
            self.board.prepare()
        everyone = control.gather("starting the watchdog", (Process.this(), self.job))
        calls.forget_turns()
        if self.rank != 0:
            self.job = everyone[0][1]
            self.board = Board(store, self.job, self.rank, self.size)
        self.processes = [process for process, _ in everyone]
        self.neighbours = [
            rank for rank, process in enumerate(self.processes) if rank != self.rank and process.is_visible()
        ]
        """The other ranks whose processes this one can see."""
        _links[:] = [*(link for link in _links if link.pid != self.pid), self]

    def has_hung_up(self, rank: int) -> bool:
        """Whether ``rank``'s connection is closed: it has died, and is not merely frozen or cut off. Never waits."""
        group = self._control.process_group
        try:
            # That debug level would count the probe, and then find this rank ahead of the others.
            if group is not None and dist.get_debug_level() != dist.DebugLevel.DETAIL:
                self._probes.append(group.recv([torch.zeros(1, device="cpu")], rank, _PROBE_TAG))
        except RuntimeError as error:
            return calls.is_lost_peer(error)
        return False

    def stamp(self, beat: Beat) -> Beat:
        """Number ``beat`` as this rank's next, and add which neighbours have ended."""
        ended = tuple(rank for rank in self.neighbours if self.processes[rank].has_ended())
        pulse = self.last_beat.pulse + 1 if self.last_beat else 1
        self.last_beat = replace(beat, pulse=pulse, ended=pack_ranks(ended))
        return self.last_beat
