"""What connects one rank's watchdog to the others. It lasts as long as the process group, and has no thread."""

import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from lightning_coll.comm import calls
from lightning_coll.comm.abort import abort_groups
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.watchdog.heartbeat import Heartbeat, pack_ranks
from lightning_coll.engines.watchdog.processes import Process
from lightning_coll.engines.watchdog.store import HeartbeatStore
from lightning_coll.engines.watchdog.timing import TIMING

_PROBE_TAG = 2  # nobody ever sends it

_peer_groups: list["PeerGroup"] = []
"""The last is current. Those before it were inherited through a fork, and are not this process's to close."""


def current_peers() -> "PeerGroup | None":
    """That of torch's default group, if this very process has opened one."""
    peers = _peer_groups[-1] if _peer_groups else None
    return peers if peers and peers.pid == os.getpid() and peers.world() is dist.group.WORLD is not None else None


class PeerGroup:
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
        self.last_beat: Heartbeat | None = None
        self.beat_now: Callable[[], None] | None = None
        """Set while a watchdog runs."""
        self.out_of_sync = False
        """A failure has left the ranks out of step, or may have."""
        self.missed: set[tuple[int, str]] = set()
        """The runs and occasions on which they could not be brought together again."""
        self.on_end: Callable[[], object] | None = None
        """Called on the watchdog's thread when the job ends, before any rank aborts its collectives."""
        self.before_abort: Callable[[], object] | None = None
        self.aborted = False
        self._aborting = threading.Lock()
        self.lost: set[int] = set()
        """The ranks that the report has given up."""
        self.ended = False
        """A report has ended the job."""

        store = dist.distributed_c10d._get_default_store()  # a group written in Python has none of its own
        self.job = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        if self.rank == 0:
            self.store = HeartbeatStore(store, self.job, self.rank, self.size)
            self.store.prepare()
        everyone = control.gather("starting the watchdog", (Process.this(), self.job))
        calls.forget_turns()
        if self.rank != 0:
            self.job = everyone[0][1]
            self.store = HeartbeatStore(store, self.job, self.rank, self.size)
        self.processes = [process for process, _ in everyone]
        self.neighbours = [
            rank for rank, process in enumerate(self.processes) if rank != self.rank and process.is_visible()
        ]
        """The other ranks whose processes this one can see."""
        _peer_groups[:] = [*(peers for peers in _peer_groups if peers.pid != self.pid), self]

    def abort(self) -> None:
        """End this rank's collectives. Its groups are of no further use."""
        with self._aborting:
            if not self.aborted:  # else it would hit those that were opened for a rescue
                if before_abort := self.before_abort:
                    before_abort()
                self.aborted = self.out_of_sync = True
                abort_groups(TIMING.settle_s)

    def job_is_over(self) -> bool:
        """For use between runs. It may block on the store."""
        return any(self.processes[rank].has_ended() for rank in self.neighbours) or self.store.job_has_ended()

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

    def stamp(self, beat: Heartbeat) -> Heartbeat:
        """Number ``beat`` as this rank's next, and add which neighbours have ended."""
        ended = tuple(rank for rank in self.neighbours if self.processes[rank].has_ended())
        sequence = self.last_beat.sequence + 1 if self.last_beat else 1
        self.last_beat = replace(beat, sequence=sequence, ended=pack_ranks(ended))
        return self.last_beat
