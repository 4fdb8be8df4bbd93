"""How the ranks that are left after a failure find each other and pass messages. It takes no collective."""

import io
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_coll.comm.groups import groups
from lightning_coll.comm.interfaces import address_towards
from lightning_coll.engines.watchdog.heartbeat import pack_ranks, unpack_ranks
from lightning_coll.engines.watchdog.peers import PeerGroup
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall
from lightning_coll.errors import CollError
from lightning_coll.process.logs import get_logger
from lightning_coll.ranks import get_master_addr

log = get_logger(__name__)

T = TypeVar("T")

_PART_BYTES = 2**22  # the store refuses 8 MiB


class Standby:
    """A second store, on another host if there is one: the job's may end with rank 0. Making it is collective."""

    def __init__(self) -> None:
        world, leaders = groups.world, groups.leaders
        self.rank = leaders.ranks[1] if leaders.size > 1 else 1
        self._server: dist.Store | None = None
        own = self._serve(leaders.size > 1) if world.rank == self.rank else None
        self._address = world.control.broadcast("opening the standby store", own, self.rank)

    def _serve(self, for_other_hosts: bool) -> tuple[str, int] | None:
        host = (for_other_hosts and address_towards(get_master_addr() or "localhost")) or "127.0.0.1"
        try:
            listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
            port = listener.getsockname()[1]
            self._server = dist.TCPStore(host, port, None, True, master_listen_fd=listener.detach())
        except (OSError, dist.DistError) as error:
            log.warning("Rank %d cannot listen on %s (%s), so nothing is saved if rank 0 dies.", self.rank, host, error)
            return None
        return host, port

    def connect(self) -> dist.Store | None:
        if self._server is not None or self._address is None:
            return self._server
        return dist.TCPStore(*self._address, timeout=timedelta(seconds=TIMING.silent_s))


class Meeting:
    """One rank's part in it. Each method has a deadline, and raises `CollError` if the store is lost."""

    def __init__(self, peers: PeerGroup, standby: Standby) -> None:
        self._peers, self._host = peers, 0
        self.present: list[int] = []
        store: dist.Store | None = peers.store.client
        limit_s = TIMING.confirm_s if 0 in self._lost() else TIMING.linger_s
        if not BackgroundCall(lambda: peers.store.client.check(["alert"])).wait(limit_s):
            store, self._host = BackgroundCall(standby.connect).wait(TIMING.linger_s), standby.rank
        if store is None:
            raise CollError(f"the ranks can meet only through rank 0 or rank {standby.rank}, and neither answers")
        self._store: Any = dist.PrefixStore(f"survivors/{peers.runs}", store)

    def call_roll(self) -> None:
        """Wait for all ranks that are not known to be lost. Every rank then has the same ``present``."""
        store, began, told = self._store, time.monotonic(), set[int]()
        self._ask(lambda: (store.append("here", f",{self._peers.rank}"), store.append("lost", ",")))

        def closed() -> bytes | None:
            if news := self._lost() - told:
                told.update(news)
                store.append("lost", f",{pack_ranks(tuple(news))}")
            here, lost = map(_ranks_in, store.multi_get(["here", "lost"]))
            # Once a rank is dead, the launcher's clock runs, and others may have gone with it unseen.
            patience_s = TIMING.linger_s if lost else TIMING.cleanup_s / 2
            if len(here | lost) == self._peers.size or time.monotonic() > began + patience_s:
                return store.compare_set("roll", "", pack_ranks(tuple(here)))
            return store.get("roll") if store.check(["roll"]) else None

        self.present = sorted(_ranks_in(self._poll(closed, lambda: False) or b""))

    def put(self, name: str, value: Any) -> None:
        content = dumps(value)
        parts = [content[start : start + _PART_BYTES] for start in range(0, len(content), _PART_BYTES)]
        for number, part in enumerate(parts):
            self._ask(self._store.set, f"{name}/{number}", part)
        self._ask(self._store.set, name, str(len(parts)))

    def get(self, name: str, sender: int, deadline: float) -> Any:
        """What ``sender`` puts there. None if it dies or leaves first, or at ``deadline``, a monotonic time."""
        peers, store = self._peers, self._store

        def is_hopeless() -> bool:
            is_dead = sender in peers.neighbours and peers.processes[sender].has_ended()
            return is_dead or time.monotonic() > deadline or self._ask(store.check, [f"left/{sender}"])

        count = self._poll(lambda: store.get(name) if store.check([name]) else None, is_hopeless)
        parts = [self._ask(store.get, f"{name}/{number}") for number in range(int(count or 0))]
        return loads(b"".join(parts)) if parts else None

    def leave(self) -> None:
        """The rank with the store goes last."""
        store, deadline = self._store, time.monotonic() + TIMING.confirm_s
        self._ask(lambda: (store.set(f"left/{self._peers.rank}", ""), store.add("left", 1)))
        if self._peers.rank == self._host:
            self._poll(lambda: store.add("left", 0) >= len(self.present) or None, lambda: time.monotonic() > deadline)

    def _lost(self) -> set[int]:
        peers = self._peers
        return peers.lost | {rank for rank in peers.neighbours if peers.processes[rank].has_ended()}

    def _poll(self, look: Callable[[], T | None], is_hopeless: Callable[[], bool]) -> T | None:
        pause_s = 0.002
        while True:
            is_last = is_hopeless()
            if (found := self._ask(look)) is not None or is_last:
                return found
            time.sleep(pause_s := min(1.5 * pause_s, TIMING.beat_s / 2))

    def _ask(self, request: Callable[..., T], *args: Any) -> T:
        call = BackgroundCall(lambda: request(*args))
        if not call.finished(2 * TIMING.linger_s) or call.error is not None:
            raise CollError(f"the store on rank {self._host}, through which the ranks meet, has stopped answering")
        return call.result  # type: ignore[return-value]


def dumps(value: Any) -> bytes:
    """Plain pickle cannot load tensors of the newer dtypes."""
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loads(content: bytes) -> Any:
    """From another rank of this job, which is trusted as in any collective on objects."""
    return torch.load(io.BytesIO(content), weights_only=False)


def _ranks_in(text: bytes) -> set[int]:
    return set().union(*map(unpack_ranks, filter(None, text.decode().split(","))))
