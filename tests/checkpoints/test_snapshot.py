"""Host copies of a checkpoint, and the checks on its weights."""

import random
from collections import OrderedDict

import torch
from torch import nn

from lightning_coll.engines.checkpoints.snapshot import Snapshots, storage_addresses
from lightning_coll.engines.checkpoints.weights import WeightChecksum, find_non_finite
from tests.checkpoints.toy import assert_same


def stored_bytes(tensors):
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


def test_later_changes_do_not_reach_the_snapshot():
    state = {"weight": torch.ones(3), "parameter": nn.Parameter(torch.ones(2)), "history": [1], "nested": {"a": 1}}
    snapshot = Snapshots().take(state)
    state["weight"].zero_()
    state["parameter"].data.zero_()
    state["history"].append(2)
    state["nested"]["a"] = 2
    assert_same(snapshot, {"weight": torch.ones(3), "parameter": torch.ones(2), "history": [1], "nested": {"a": 1}})
    assert type(snapshot["parameter"]) is nn.Parameter


def test_views_are_cut_out_of_their_buffer_and_ties_are_kept():
    flat = torch.randn(100_000)
    snapshot = Snapshots().take([flat[64:80], flat[64:80], flat[5000:5016], flat.view(100, -1)[:, 7]])
    assert snapshot[0].data_ptr() == snapshot[1].data_ptr()
    assert stored_bytes(snapshot) == 4 * (16 + 16 + 100)


def test_any_views_keep_their_values():
    draw = random.Random(0)
    for _ in range(300):
        base = torch.randn(6, 8).to(draw.choice([torch.float32, torch.bfloat16, torch.int64, torch.complex64]))
        views = []
        for _ in range(draw.randint(1, 4)):
            view = base[draw.randint(0, 6) : draw.randint(0, 6), draw.randint(0, 4) :: draw.randint(1, 3)]
            views.append(draw.choice([view, view.T, view.expand(2, -1, -1), base[2, 3], view.conj()]))
        expected = [view.clone() for view in views]
        snapshot = Snapshots().take(views)
        base.zero_()
        assert_same(snapshot, expected)


def test_layouts_and_metadata_survive():
    state = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last).state_dict()
    state["sparse"] = torch.eye(3).to_sparse()
    snapshot = Snapshots().take(state)
    assert_same(snapshot, state)
    assert type(snapshot) is OrderedDict and snapshot._metadata == state._metadata
    assert snapshot["0.weight"].stride() == state["0.weight"].stride()


def test_each_snapshot_reuses_the_memory_of_the_last_and_copies_are_not_copied():
    snapshots, gathered = Snapshots(), torch.ones(7)
    first = snapshots.take([torch.ones(1000), torch.ones(10)])
    second = snapshots.take([torch.zeros(10), torch.zeros(1000), gathered], storage_addresses(gathered))
    assert storage_addresses(second) == storage_addresses([first, gathered])


def test_lent_memory_is_the_last_snapshots_and_never_shared_within_one():
    snapshots, addresses = Snapshots(), []
    for step in range(3):
        lent = snapshots.lend(6, torch.float32).view(2, 3).fill_(step)
        snapshot = snapshots.take([lent, torch.full((6,), -1.0)], storage_addresses(lent))
        assert_same(snapshot, [torch.full((2, 3), float(step)), torch.full((6,), -1.0)])
        addresses.append((storage_addresses(snapshot), snapshot))
    assert addresses[0][0] == addresses[1][0] == addresses[2][0]


def test_nan_counts_anywhere_and_infinity_in_parameters():
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2).half(), nn.LazyLinear(2))
    module[2].weight.data.fill_(60_000)
    module[1].running_var[0] = torch.inf
    assert find_non_finite(module) == set()
    module[1].running_mean[1] = torch.nan
    module[0].bias.data[0] = -torch.inf
    assert find_non_finite(module) == {("1.running_mean", "NaN"), ("0.bias", "infinity")}


class Quantised(torch.Tensor):
    """As the 4-bit weights of QLoRA: a float by its dtype, with only the few operations that a layer needs."""

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.detach.default:
            return cls._make_wrapper_subclass(cls, args[0].shape)
        raise NotImplementedError(operation)


def test_what_is_not_saved_or_is_frozen_and_quantised_cannot_prevent_a_save():
    module = nn.Sequential(nn.Linear(2, 2))
    module[0].register_buffer("scratch", torch.full((2,), torch.nan), persistent=False)
    module[0].base = nn.Parameter(Quantised._make_wrapper_subclass(Quantised, (2,)), requires_grad=False)
    assert find_non_finite(module) == set()
    module.register_buffer("scratch", module[0].scratch)
    assert find_non_finite(module) == {("scratch", "NaN")}


def test_a_swap_through_data_is_noticed_and_so_is_its_undoing():
    module = nn.Linear(4, 4)
    mark, saved = WeightChecksum(module), module.weight.data.clone()
    module.weight.data.mul_(0.999)
    assert mark.has_changed()
    module.weight.data.copy_(saved)
    assert not mark.has_changed()


def test_a_swap_of_saved_buffers_alone_is_noticed():
    module = torch.nn.BatchNorm1d(2)
    module.register_buffer("unset", torch.tensor(torch.nan))
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    mark = WeightChecksum(module)
    module.cache += 1
    assert not mark.has_changed()
    module.running_mean += 1
    assert mark.has_changed()
