"""After an exception, ranks learn through the store whether all have one, and whether collectives still pair up."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import Enum

import torch.distributed as dist

from lightning_coll.comm import abort, backend, calls, startup
from lightning_coll.comm.groups import groups
from lightning_coll.engines.watchdog.peers import PeerGroup, current_peers
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall
from lightning_coll.errors import CollError

CAUGHT = "caught"
NEXT_RUN = "next run"
"""The occasions on which ranks regroup: the first collective after a catch, and the start of another run."""


class Outcome(str, Enum):
    """Every rank that answers a rendezvous gets the same."""

    SAME_PLACE = "same place"
    """All came, from the same place and with the same collectives launched."""
    OTHER_PLACES = "other places"
    """As that, but from different places."""
    DESYNCED = "desynced"
    """All came, but some have launched collectives that others have not."""
    INCOMPLETE = "incomplete"
    """Some did not come in time."""


def rendezvous(peers: PeerGroup, occasion: str, place: object, limit_s: float, give_up: Callable[[], bool]) -> Outcome:
    """Wait for all ranks to answer on this occasion of the latest run. It calls no collective."""
    store, keys = _store_of(peers, occasion), list(map(str, range(peers.size)))
    answer = json.dumps([str(place), peers.aborted, _launched()])

    def attend() -> Outcome:
        store.set(keys[peers.rank], answer)
        proposal = _compare(store.multi_get(keys)) if store.add("arrived", 1) == peers.size else None
        deadline, pause_s = time.monotonic() + limit_s, 0.002
        while not (proposal or store.check(["outcome"]) or time.monotonic() >= deadline or give_up()):
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, TIMING.beat_s / 2)
        # The first outcome that any rank proposes holds for all.
        return Outcome(store.compare_set("outcome", "", proposal or Outcome.INCOMPLETE).decode())

    def barrier() -> None:
        if store.add("at barrier", 1) == peers.size:
            store.set("go", "")
        store.wait(["go"], timedelta(seconds=TIMING.confirm_s))

    outcome = BackgroundCall(attend).wait(limit_s + TIMING.confirm_s) or Outcome.INCOMPLETE
    if outcome == Outcome.DESYNCED:
        # An abort follows. torch ends a process whose NCCL collective finds the peer gone before it is itself aborted.
        BackgroundCall(barrier).wait(TIMING.confirm_s)
    peers.out_of_sync = outcome in (Outcome.DESYNCED, Outcome.INCOMPLETE)
    if not peers.out_of_sync:
        backend.land_transfers()  # gloo stalls a connection on which a receive was dropped
    return outcome


def regroup(occasion: str) -> bool:
    """If ranks are out of sync, wait for all to call this, as a collective would. Returns whether all have."""
    peers = current_peers()
    if peers is None or not peers.out_of_sync:
        return True
    if peers.ended or (peers.runs, occasion) in peers.missed:
        return False

    def is_hopeless() -> bool:
        return peers.job_is_over() or (occasion == CAUGHT and _store_of(peers, NEXT_RUN).check(["arrived"]))

    outcome = rendezvous(peers, occasion, "", groups.timeout.total_seconds(), is_hopeless)
    if outcome == Outcome.INCOMPLETE:
        peers.missed.add((peers.runs, occasion))
        return False
    if outcome == Outcome.DESYNCED:
        startup.reopen_world(f"after-run-{peers.runs}")
    groups.repair = None
    return True


def regroup_on_next_collective() -> None:
    """When a failed run is over: if ranks are out of sync, the next collective must bring them together first."""
    peers = current_peers()
    if peers is not None and peers.out_of_sync:
        groups.repair = lambda: require(regroup(CAUGHT), "call a collective")


def require(regrouped: bool, action: str) -> None:
    if not regrouped:
        raise CollError(
            f"Rank {dist.get_rank()} cannot {action}: its last run ended with an exception, and the other ranks have "
            "not come here. To go on after an exception, raise it and catch it on every rank."
        )


def _store_of(peers: PeerGroup, occasion: str) -> dist.Store:
    return dist.PrefixStore(f"rendezvous/{peers.runs}/{occasion}", peers.store.client)


def _launched() -> dict[str, list[int]]:
    turns = calls.turns()
    counts = {str(group.group_name): [turns.get(group.group_name, 0)] for group in abort.all_groups()}
    with suppress(AttributeError, RuntimeError):  # the backend's own count has torch's wrapper and raw calls too
        world = dist.distributed_c10d._get_default_group()
        counts[world.group_name].append(world._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return counts


def _compare(answers: list[bytes]) -> Outcome:
    places: set[str] = set()
    first: dict[str, list[int]] = {}
    for place, aborted, launched in map(json.loads, answers):
        places.add(place)
        if aborted or any(first.setdefault(group, count) != count for group, count in launched.items()):
            return Outcome.DESYNCED
    return Outcome.SAME_PLACE if len(places) == 1 else Outcome.OTHER_PLACES
