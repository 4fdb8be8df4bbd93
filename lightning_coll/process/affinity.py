"""Which CPUs each rank of a host gets, and moving a whole process onto them. Linux only."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

SYSFS = Path("/sys")
_ENOUGH_NEAR = 8


class Claim(NamedTuple):
    """What one rank tells the others on its host."""

    allowed: frozenset[int]
    """The CPUs it may run on now."""
    near: frozenset[int] = frozenset()
    """The CPUs of its GPU's NUMA node; empty if unknown."""
    least: int = 1
    """With fewer CPUs than this, it is better off unpinned."""


class Plan(NamedTuple):
    """One set of CPUs per rank, or none and the reason."""

    shares: list[frozenset[int]] | None
    reason: str = ""


def plan_shares(claims: Sequence[Claim], cores: Mapping[int, int]) -> Plan:
    """Split a host among its ranks. ``cores`` maps a CPU to its physical core. All ranks compute the same plan."""
    allowed = claims[0].allowed
    if not allowed:
        return Plan(None, "not supported here")
    if any(claim.allowed != allowed for claim in claims):
        return Plan(None, "bound by the launcher")
    # A remote CPU is better than none: loaders starve when most of the allowed CPUs are far from the GPUs.
    fair = min(len(allowed) // len(claims) // 2, _ENOUGH_NEAR)
    for pools, floor in (([claim.near & allowed for claim in claims], fair), ([allowed] * len(claims), 0)):
        shares = _split_pools(pools, cores)
        if all(len(share) >= max(claim.least, floor) for share, claim in zip(shares, claims, strict=True)):
            return Plan(shares)
    return Plan(None, "too few CPUs")


def _split_pools(pools: Sequence[frozenset[int]], cores: Mapping[int, int]) -> list[frozenset[int]]:
    shares: dict[int, frozenset[int]] = {}
    for pool in dict.fromkeys(pools):
        ranks = [rank for rank, own in enumerate(pools) if own == pool]
        shares.update(zip(ranks, _split(pool.difference(*shares.values()), len(ranks), cores), strict=True))
    return [shares[rank] for rank in range(len(pools))]


def _split(cpus: Collection[int], parts: int, cores: Mapping[int, int]) -> list[frozenset[int]]:
    """Cut between physical cores where there are enough, so that no two ranks share one."""
    ordered = sorted(cpus, key=lambda cpu: (cores.get(cpu, cpu), cpu))
    units = [list(siblings) for _, siblings in groupby(ordered, lambda cpu: cores.get(cpu, cpu))]
    if len(units) < parts:
        units = [[cpu] for cpu in ordered]
    edges = [len(units) * part // parts for part in range(parts + 1)]
    return [frozenset(cpu for unit in units[edges[i] : edges[i + 1]] for cpu in unit) for i in range(parts)]


def allowed_cpus() -> frozenset[int]:
    """The CPUs this process may run on; empty where the system cannot say."""
    return frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else frozenset()


def cpus_near(pci_address: str, sysfs: Path = SYSFS) -> frozenset[int]:
    """The CPUs of a PCI device's NUMA node; empty if it has none, or if a container hides the files."""
    device = sysfs / "bus/pci/devices" / pci_address
    node = _read(device / "numa_node")
    return parse_cpus(_read(sysfs / f"devices/system/node/node{node}/cpulist") or _read(device / "local_cpulist"))


def physical_cores(cpus: Collection[int], sysfs: Path = SYSFS) -> dict[int, int]:
    """Map each CPU to the lowest-numbered CPU of its core."""
    lists = {cpu: _read(sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    return {cpu: min(parse_cpus(text), default=cpu) for cpu, text in lists.items()}


def parse_cpus(text: str) -> frozenset[int]:
    """Read the kernel's form, such as ``0-3,8``."""
    spans = [part.split("-") for part in text.split(",") if part]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def format_cpus(cpus: Collection[int]) -> str:
    """Write the kernel's form."""
    runs = [[cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@contextmanager
def pinned(cpus: Collection[int]) -> Iterator[None]:
    """Run every thread on ``cpus``. Afterwards each has its old CPUs again, and newer threads have the process's."""
    default = os.sched_getaffinity(0)
    before = {}
    try:
        for thread in _threads():
            with suppress(ProcessLookupError):
                before[thread] = os.sched_getaffinity(thread)
                os.sched_setaffinity(thread, cpus)
        yield
    finally:
        for thread in _threads():
            with suppress(OSError):  # the thread has ended, or the job has since lost these CPUs
                os.sched_setaffinity(thread, before.get(thread, default))


def _threads() -> list[int]:
    # The system call moves one thread, and the backend and torch have started theirs by now.
    try:
        return [int(name) for name in os.listdir("/proc/self/task")]
    except OSError:
        return [0]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
