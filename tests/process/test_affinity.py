import os
import random
import threading

import pytest
import torch

from lightning_coll import ConfigError
from lightning_coll.process import affinity
from lightning_coll.process.affinity import Claim, format_cpus, parse_cpus, plan_shares
from tests.harness import make_trainer, run_ranks
from tests.process.models import Tiny

CPUS = sorted(affinity.allowed_cpus())[:2]
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
# Two sockets of eight cores, each core with the threads n and n + 16.
NODES = [parse_cpus("0-7,16-23"), parse_cpus("8-15,24-31")]
CORES = {cpu: cpu % 16 for cpu in range(32)}


def planned(allowed, nodes, least=1):
    claims = [Claim(parse_cpus(allowed), frozenset() if node is None else NODES[node], least) for node in nodes]
    plan = plan_shares(claims, CORES)
    return [format_cpus(share) for share in plan.shares] if plan.shares else plan.reason


@pytest.mark.parametrize(
    ("allowed", "nodes", "least", "expected"),
    [
        ("0-31", [0, 0, 1, 1], 2, ["0-3,16-19", "4-7,20-23", "8-11,24-27", "12-15,28-31"]),
        ("0-31", [1, 0, 1], 2, ["8-11,24-27", "0-7,16-23", "12-15,28-31"]),
        ("0-31", [1], 2, ["8-15,24-31"]),
        ("4-11", [1, 0], 2, ["8-11", "4-7"]),
        ("0-7", [1, 1], 2, ["0-3", "4-7"]),  # the job was given the far socket
        ("0-8,16-23", [1, 0], 1, ["0-3,16-19", "4-8,20-23"]),  # one near CPU would starve the loader
        ("0-31", [None, None], 1, ["0-7,16-23", "8-15,24-31"]),
        ("0,16", [None, None], 1, ["0", "16"]),
        ("0-1", [None] * 3, 1, "too few CPUs"),
        ("0-2", [0, 0], 2, "too few CPUs"),
        ("", [None], 1, "not supported here"),
    ],
)
def test_plans(allowed, nodes, least, expected):
    assert planned(allowed, nodes, least) == expected


def test_any_plan_is_disjoint_allowed_and_large_enough():
    generator, pinned = random.Random(0), 0
    for _ in range(500):
        allowed = frozenset(generator.sample(range(32), generator.randint(1, 32)))
        nears = generator.choices([*NODES, frozenset(), frozenset(range(32))], k=generator.randint(1, 8))
        least = generator.randint(1, 3)
        shares = plan_shares([Claim(allowed, near, least) for near in nears], CORES).shares
        if shares is None:
            assert len(allowed) < 2 * least * len(nears)
            continue
        pinned += 1
        assert sum(map(len, shares)) == len(allowed & frozenset().union(*shares))
        assert min(map(len, shares)) >= least
        assert all(parse_cpus(format_cpus(share)) == share for share in shares)
    assert pinned > 200


def test_topology_is_read_from_sysfs(tmp_path):
    files = {
        "bus/pci/devices/0000:3b:00.0/numa_node": "1",
        "bus/pci/devices/0000:5e:00.0/numa_node": "-1",
        "bus/pci/devices/0000:5e:00.0/local_cpulist": "0-3",
        "devices/system/node/node1/cpulist": "8-9,24",
        "devices/system/cpu/cpu24/topology/thread_siblings_list": "8,24",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    near = [affinity.cpus_near(f"0000:{bus}:00.0", tmp_path) for bus in ("3b", "5e", "af")]
    assert near == [{8, 9, 24}, {0, 1, 2, 3}, set()]
    assert affinity.physical_cores([9, 24], tmp_path) == {9: 9, 24: 8}


def state(module=None):
    """The distinct CPU lists of all this process's threads, and torch's thread count."""
    masks = set()
    for thread in affinity._threads():
        try:
            masks.add(tuple(sorted(os.sched_getaffinity(thread))))
        except ProcessLookupError:
            continue
    return [list(mask) for mask in masks], torch.get_num_threads()


def during_fit(**options):
    before, module = state(), Tiny(state)
    trainer = make_trainer({"pin_cpus": "auto", **options}, max_steps=1)
    trainer.fit(module)
    assert state() == before
    return (*module.seen[0], trainer.strategy.process.pinning)


@needs_two_cpus
def test_all_threads_are_pinned_for_the_run_only():
    def run():
        os.sched_setaffinity(0, CPUS)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        cases = [{}, {"pin_cpus": [CPUS[1:], CPUS[:1]]}, {"pin_cpus": False}, {"num_threads": 2}]
        return [during_fit(**options) for options in cases]

    for rank, (auto, listed, off, two_threads) in enumerate(run_ranks(run, 2)):
        assert auto == ([[CPUS[rank]]], 1, "pinned")
        assert listed == ([[CPUS[1 - rank]]], 1, "as listed")
        assert off == ([CPUS], 1, "not pinned")
        assert two_threads == ([CPUS], 2, "not pinned: too few CPUs")


@needs_two_cpus
def test_pinning_stands_down():
    def crowded():
        os.sched_setaffinity(0, CPUS)
        return during_fit()

    def bound():
        os.sched_setaffinity(0, CPUS[: 1 + int(os.environ["RANK"])])
        return during_fit()

    assert run_ranks(crowded, 3) == [([CPUS], 1, "not pinned: too few CPUs")] * 3
    assert run_ranks(bound, 2) == [([cpus], 1, "not pinned: bound by the launcher") for cpus in (CPUS[:1], CPUS)]


@needs_two_cpus
def test_threads_fit_the_listed_cpus_and_a_failure_restores_both():
    def run():
        os.sched_setaffinity(0, CPUS)
        torch.set_num_threads(2)
        seen = []
        with pytest.raises(ZeroDivisionError):
            make_trainer({"pin_cpus": [CPUS[:1]]}, max_steps=1).fit(Tiny(lambda _: seen.append(state()) or 1 / 0))
        return seen[0], state()

    assert run_ranks(run, 1) == [(([CPUS[:1]], 1), ([CPUS], 2))]


def test_bad_cpu_lists():
    def run():
        for lists in ([[0], [1]], [[]]):
            with pytest.raises(ConfigError, match="one list of at least one CPU for each of the 1 ranks"):
                make_trainer({"pin_cpus": lists})
        with pytest.raises(ConfigError, match="Rank 0: pin_cpus asks for CPUs 9999, but this process may only use"):
            make_trainer({"pin_cpus": [[9999]]}, max_steps=1).fit(Tiny())

    run_ranks(run, 1)
