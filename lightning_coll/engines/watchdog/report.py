"""Words a diagnosis: a few lines for the console whatever the job's size, and the rest for the file."""

import hashlib
import textwrap
from collections import defaultdict
from collections.abc import Mapping

from lightning_coll.engines.watchdog.diagnosis import Diagnosis, Snapshot
from lightning_coll.engines.watchdog.heartbeat import State, name_ranks, pack_ranks

PREFIX = "[watchdog]"
_CONSOLE_ROWS = 8

_Place = tuple[str, str, str]


def name_of(diagnosis: Diagnosis, snapshot: Snapshot) -> str:
    """The same for the same trouble, so that work that is slow in every epoch is reported once."""
    if diagnosis.fatal:
        return "failure"
    places = sorted({snapshot.place(rank) for rank in diagnosis.blamed})
    return f"stall-{hashlib.blake2b(repr((snapshot.run, places)).encode(), digest_size=3).hexdigest()}"


def summary(diagnosis: Diagnosis, snapshot: Snapshot) -> str:
    """The diagnosis, then the ranks by place with the blamed ones first, then what to do."""
    groups = _groups(diagnosis, snapshot)
    rows = [(name_ranks(ranks), *place) for place, ranks in groups[:_CONSOLE_ROWS]]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [f"{PREFIX} {diagnosis.headline}", *diagnosis.traceback.splitlines()]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if rest := groups[_CONSOLE_ROWS:]:
        lines.append(f"  and {sum(len(ranks) for _, ranks in rest)} more ranks in {len(rest)} other places")
    if unknown := set(range(snapshot.size)) - snapshot.beats.keys():
        lines.append(f"  {name_ranks(unknown)}: not known here, without the store")
    return "\n".join([*lines, *textwrap.wrap(diagnosis.advice, 116, break_on_hyphens=False)])


def details(diagnosis: Diagnosis, snapshot: Snapshot, hosts: Mapping[int, str], stacks: Mapping[int, str]) -> str:
    """Every place in full, then each distinct set of stacks once."""
    lines = ["", "Places"]
    lines += [
        f"  {pack_ranks(tuple(ranks))}: {', '.join(filter(None, place))}"
        for place, ranks in _groups(diagnosis, snapshot)
    ]
    lines += ["", "Processes", *(f"  rank {rank}: {hosts[rank]}" for rank in sorted(diagnosis.blamed)[:64])]
    alike = defaultdict(list)
    for rank, text in sorted(stacks.items(), key=lambda item: (item[0] not in diagnosis.blamed, item[0])):
        alike[text].append(rank)
    return "\n".join(lines) + "\n" + "".join(stack_section(ranks, text) for text, ranks in alike.items())


def stack_section(ranks: list[int], text: str) -> str:
    return f"\n===== rank{'s' * (len(ranks) > 1)} {pack_ranks(tuple(ranks))} =====\n{text}"


def _groups(diagnosis: Diagnosis, snapshot: Snapshot) -> list[tuple[_Place, list[int]]]:
    groups = defaultdict(list)
    for rank, beat in sorted(snapshot.beats.items()):
        outside = beat.state == State.OUTSIDE
        groups["" if outside else beat.step, _doing(snapshot, rank), "" if outside else beat.line or ""].append(rank)
    blamed = set(diagnosis.blamed)
    return sorted(groups.items(), key=lambda group: (blamed.isdisjoint(group[1]), -len(group[1])))


def _doing(snapshot: Snapshot, rank: int) -> str:
    beat = snapshot.beats[rank]
    where = beat.operation or beat.activity or "user code"
    if beat.state == State.FAILED:
        return f"raised {beat.error}"
    if beat.state == State.LOST_PEER:
        return f"lost a peer in {where}"
    if beat.state == State.OUTSIDE:
        if rank in snapshot.gone:
            return "has exited"
        return "has finished this run" if beat.run >= snapshot.run else "has not started this run"
    if rank in snapshot.gone or rank in snapshot.silent:
        return f"{'gone' if rank in snapshot.gone else 'silent'}, last seen in {where}"
    return f"waits in {where}" if beat.operation else f"in {where}"
