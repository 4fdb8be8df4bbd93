"""Makes sure that all ranks have come to a line of user code that needs something sharded."""

import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from lightning_coll.comm import calls
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.watchdog.heartbeat import State
from lightning_coll.engines.watchdog.peers import PeerGroup, current_peers
from lightning_coll.errors import CollError
from lightning_coll.process.call_site import user_line

PATIENCE_S = 10.0
_LOOK_EVERY_S = 0.25
_ALL, _SOME, _GO_ON = "all", "some", "go on"


def meet_to_read(control: ControlChannel, subject: str, way_out: str, values: Sequence[int] = ()) -> list[int]:
    """``control.all_max``. If some ranks have gone on without it, the error shows the line and the way out."""
    line, peers = user_line(), current_peers()
    shown = f"a read of sharded {subject}{f' at {line}' if line else ''} (do that on every rank, or {way_out})"
    if peers is None or peers.beat_now is None or control.process_group is None:
        return control.all_max(f"read of {subject}", values, shown)
    # A rank that has gone on may be waiting for a transfer, and would never come to the control channel.
    store, channel = _store(control, f"read/{peers.job}/{peers.runs}"), control.process_group.group_name
    with calls.waiting(shown, control.ranks):
        if _verdict(store, len(control.ranks), lambda: _see_others(peers, channel), _LOOK_EVERY_S) == _SOME:
            raise CollError(f"Rank {peers.rank}: other ranks have gone on without joining {shown}.")
    result = control.all_max(f"read of {subject}", values, shown)
    for key in ("arrived", "verdict") if peers.rank == control.ranks[0] else ():
        store.delete_key(key)
    return result


def all_come(control: ControlChannel, purpose: str) -> bool:
    """Whether all ranks call this in time. Unlike a collective, it does no harm if they are gone or busy."""
    if len(control.ranks) == 1:
        return True
    try:
        return _verdict(_store(control, purpose), len(control.ranks), lambda: _SOME, PATIENCE_S) == _ALL
    except (dist.DistError, ValueError):  # the store has ended with rank 0, or the world is closed
        return False


def _store(control: ControlChannel, purpose: str) -> dist.Store:
    prefix = f"lightning_coll/{purpose}/{control.ranks[0]}/{control.frames}"
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def _verdict(store: dist.Store, size: int, judge: Callable[[], str | None], every_s: float) -> str:
    """Wait until all have arrived, or until ``judge``, which the first to arrive asks now and then, has an answer."""
    place, pause_s, due = store.add("arrived", 1), 1e-4, time.monotonic() + every_s
    verdict = _ALL if place == size else None
    while verdict is None and not store.check(["verdict"]):
        time.sleep(pause_s := min(1.3 * pause_s, 0.05))
        if place == 1 and time.monotonic() > due:
            verdict, due = judge(), time.monotonic() + every_s
    return store.compare_set("verdict", "", verdict or _SOME).decode()


def _see_others(peers: PeerGroup, control_channel: str) -> str | None:
    """By the ranks' heartbeats: None as long as the missing ones may just be slow."""
    own, beats = calls.turns(), [beat for beat in peers.store.heartbeats() if beat.run == peers.runs]
    ahead = {name for beat in beats for name, count in beat.turns.items() if count > own.get(name, count)}
    if control_channel in ahead or any(beat.state != State.RUNNING for beat in beats):
        return _GO_ON  # to all_max, which tells all ranks, or the watchdog, what is wrong
    return _SOME if ahead else None
