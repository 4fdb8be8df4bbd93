import copy
import json
import os
import re

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf

from lightning_coll import ConfigError, ranks
from lightning_coll import collectives as c
from lightning_coll.collectives import GroupManager, groups
from tests.collectives.helpers import Probe, error_of, run_connected
from tests.harness import current_backend, make_trainer, run_ranks


def tensor(value):
    return torch.tensor(value, device=ranks.get_device())


def life_cycle(rank):
    assert GroupManager() is groups
    odd, rest, one = groups.create("odd", [3, 1]), groups.create("a_rest", range(3)), groups.create("one", [2])
    assert groups.create("odd", (1, 3)) is groups.find("odd") is groups["odd"] is odd
    assert copy.deepcopy([groups, odd]) == [groups, odd]  # as when a module that holds them is copied for an EMA
    assert groups.find("even") is None and "even" not in groups and "odd" in groups
    assert list(groups) == [odd, rest, one] and groups.names() == ["odd", "a_rest", "one"]
    assert (odd.ranks, odd.size, odd.is_member, rank in odd) == ((1, 3), 2, rank % 2 == 1, rank % 2 == 1)
    assert (groups.world.ranks, groups.world.rank) == ((0, 1, 2, 3), rank)
    info = json.loads(json.dumps(groups.group_info()))
    assert list(info.items()) == [("odd", [1, 3]), ("a_rest", [0, 1, 2]), ("one", [2])]
    use_groups(rank)
    groups.destroy("odd")
    assert groups.names() == ["a_rest", "one"]
    groups.destroy_all()
    assert groups.group_info() == {} and c.all_reduce(tensor(1)) == 4
    assert [group.name for group in groups.create_groups(info)] == list(info)
    use_groups(rank)
    groups.destroy(groups.create("all", range(4)))
    assert c.all_reduce(tensor(1)) == 4


def use_groups(rank):
    if (odd := groups["odd"]).is_member:
        assert odd.rank == rank // 2
        assert c.all_reduce(tensor(rank), group="odd") == 4
        assert c.all_reduce(tensor(rank), "bxor", group=odd) == 2
        assert (c.broadcast(tensor(rank), group=odd), c.broadcast(tensor(rank), root=3, group=odd)) == (1, 3)
        assert c.reduce_scatter(tensor([1, 2, 3]), group=odd).tolist() == [[2, 4], [6]][odd.rank]
        assert c.all_gather_v(tensor([rank] * rank), group=odd).values.tolist() == [1, 3, 3, 3]
        assert (c.all_gather_object(rank, group=odd), c.broadcast_object(rank, 3, group=odd)) == ([1, 3], 3)
        dist.all_reduce(raw := tensor(rank), group=odd.process_group)
        assert raw == 4
    if rank < 3:
        assert c.all_gather(tensor(rank), group="a_rest").tolist() == [0, 1, 2]
    if rank == 2:
        assert c.all_reduce(tensor(5.0), "mean", group="one") == 5
        c.barrier(group="one")


def test_life_cycle(backend):
    run_connected(lambda: life_cycle(ranks.get_global_rank()), 4, backend=backend)


def from_forked_child(action):
    if (pid := os.fork()) == 0:
        os._exit("forked process" not in error_of(action))
    return os.waitpid(pid, 0)[1] == 0


def misuse(rank):
    pair, gone = groups.create("pair", [0, 1]), groups.create("gone", [0, 2])
    groups.destroy(gone)
    cases = [
        (lambda: groups.create("pair", [0, 2]), r"GroupError: .* exists with the members \[0, 1\]"),
        (lambda: groups.create("x", [1, 1]), "GroupError: .* a rank is repeated"),
        (lambda: groups.create("x", [0, 3]), "GroupError: .* out of range. This job has ranks 0 to 2"),
        (lambda: groups.create("x", [-1]), "GroupError: .* out of range"),
        (lambda: groups.create("x", []), "GroupError: .* at least one"),
        (lambda: groups.create("x", [0.5]), "GroupError: .* as integers"),
        (lambda: groups.create("host", [0]), "GroupError: .* built in"),
        (lambda: groups.create("x", [0, 2 if rank == 2 else 1]), r"(?s)RankMism.*rank 2: groups.create\('x', \[0, 2\]"),
        (lambda: groups.create("x", [0, 1, 1 if rank else 2]), "RankMismatchError"),
        (lambda: groups.destroy("pair" if rank else "x"), "RankMismatchError"),
        (lambda: groups.destroy("world"), "GroupError: .* built in"),
        (lambda: groups.destroy("gone"), "GroupError: .* no group named 'gone'"),
        (lambda: groups.destroy(gone), "GroupError: .* destroyed already"),
        (lambda: c.barrier(group=gone), f"GroupError: Rank {rank} used the group 'gone', which has been destroyed"),
        (lambda: c.barrier(group="gone"), "GroupError: .* no group named 'gone'"),
        (lambda: c.broadcast(tensor(1), 2, group=pair), "GroupError: " + ("root=2" if rank < 2 else "Rank 2 used")),
        (lambda: c.all_reduce(tensor(1), group=pair), "no error" if rank < 2 else r".* whose members are \[0, 1\]"),
        (lambda: pair.rank, "no error" if rank < 2 else ".* whose members are"),
    ]
    for action, expected in cases:
        assert re.match(expected, message := error_of(action)), message
    assert from_forked_child(c.barrier)
    assert groups.group_info() == {"pair": [0, 1]} and c.all_reduce(tensor(1)) == 3


def test_misuse_is_an_error_and_not_a_hang(backend):
    run_connected(lambda: misuse(ranks.get_global_rank()), 3, backend=backend)


def test_groups_inherit_the_timeout():
    def timeouts():
        with c.init("gloo", timeout_s=77):
            return seconds_of(groups.create("pair", [0, 1]))

    assert run_ranks(timeouts, 3) == [{77}, {77}, None]


def seconds_of(group):
    if not group.is_member:
        return None
    both = (group.process_group, group.control.process_group)
    return {each._get_backend(torch.device("cpu")).options._timeout.total_seconds() for each in both}


def test_groups_from_yaml_serve_every_run():
    def observe():
        total = c.all_reduce(tensor(ranks.get_global_rank()), group="ends").item() if groups["ends"].is_member else None
        return total, seconds_of(groups["ends"])

    def fit_twice():
        options, seen = dict(OmegaConf.create("{groups: {ends: [2, 0]}, timeout: 99}")), []
        for _ in range(2):
            make_trainer(options, max_steps=1).fit(model := Probe(observe))
            seen.append(model.observed)
        return seen

    assert run_ranks(fit_twice, 3) == [[(2, {99})] * 2, [(None, None)] * 2, [(2, {99})] * 2]


@pytest.mark.parametrize(("given", "message"), [({"a": [0, 2]}, "ranks 0 to 1"), ({"host": [0]}, "built in")])
def test_a_bad_group_is_refused_before_any_rank_starts(given, message):
    def build():
        with pytest.raises(ConfigError, match=message):
            make_trainer({"groups": given})

    run_ranks(build, 2)


def test_a_group_that_other_code_made_is_taken_up(backend):
    def use():
        if current_backend() == "nccl":
            torch.cuda.set_device(ranks.get_device())
        dist.init_process_group(current_backend())
        total = c.all_reduce(tensor(1)).item()
        with c.init():
            pass
        return total, dist.is_initialized()

    assert run_ranks(use, 2, backend=backend) == [(2, True)] * 2


def test_a_lone_process_has_groups_too():
    def alone():
        group = groups.create("me", [0])
        return group.rank, groups.host.ranks, c.all_gather_object("x", group=group), c.broadcast_object(b"y")

    assert run_ranks(alone, 1) == [(0, (0,), ["x"], b"y")]
