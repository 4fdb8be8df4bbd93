"""Every rank's shard, built in one process."""

import itertools
import pickle

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_coll.engines.metrics import sharding
from lightning_coll.engines.metrics.samplers import EvaluationSampler, can_unpad, sharding_sampler
from tests.metrics.scripted import numbers


def samplers(loader, world, predicting=False, limit=None):
    return [EvaluationSampler(loader, rank, world, predicting, limit) for rank in range(world)]


def counted(shards):
    return sorted(i for one in shards for at, batch in enumerate(one.batches) if at not in one.repeats for i in batch)


def have_equal_shapes(shards):
    return len({tuple(map(len, shard.batches)) for shard in shards}) == 1


def test_ranks_get_the_samples_of_ddp_in_equal_batches_and_each_counts_once():
    for count, size, world in itertools.product(range(1, 30), range(1, 6), range(1, 6)):
        dealt = samplers(numbers(count, size), world)
        shards = [ours.shard() for ours in dealt]
        assert counted(shards) == list(range(count))
        assert have_equal_shapes(shards)
        for rank, ours in enumerate(dealt):
            stock = DistributedSampler(range(count), world, rank, shuffle=False)
            assert (list(ours.sampler), len(ours.sampler)) == (list(stock), len(stock))
            assert ours.rounds() == len(BatchSampler(stock, size, False)) >= len(shards[rank].batches) - 1


def test_drop_last_keeps_what_one_process_would_in_full_batches():
    for count, size, world in itertools.product(range(30), range(1, 6), range(1, 5)):
        dealt = samplers(numbers(count, size, drop_last=True), world)
        assert counted([ours.shard() for ours in dealt]) == list(range(count - count % size))
        assert all([len(batch) for batch in ours] == [size] * ours.rounds() for ours in dealt)


def test_custom_batches_stay_whole():
    for sizes, world in itertools.product(itertools.product([1, 2, 5], repeat=4), range(1, 7)):
        batches = [[(number, i) for i in range(size)] for number, size in enumerate(sizes)]
        shards = [sharding.shard_batches(batches, rank, world) for rank in range(world)]
        assert all(batch in batches for shard in shards for batch in shard.batches)
        assert counted(shards) == [item for batch in batches for item in batch]
        assert len({len(shard.batches) for shard in shards}) == 1
        assert have_equal_shapes(shards) or len(set(sizes[:-1])) > 1


def test_prediction_repeats_nothing_and_drops_nothing():
    dealt = samplers(numbers(9, 4, drop_last=True), 2, predicting=True)
    assert [list(ours) for ours in dealt] == [[[0, 2, 4, 6], [8]], [[1, 3], [5, 7]]]


def test_a_distributed_sampler_keeps_its_order_and_its_padding_is_known():
    for rank in range(3):
        sampler = DistributedSampler(range(10), 3, rank, shuffle=True, seed=5)
        sampler.set_epoch(2)
        loader = numbers(10, 2, sampler=sampler)
        assert can_unpad(loader, rank, 3)
        ours = EvaluationSampler(loader, rank, 3, False, None)
        assert (list(ours.sampler), ours.shard().repeats) == (list(sampler), {2} if rank else set())


def test_the_padding_of_another_sampler_is_set_apart_but_repeats_on_purpose_are_not():
    blocks = [[[0, 1, 2], [3]], [[4, 5, 0], [1]]]
    flags = sharding.find_padding(blocks, 6)
    shards = [sharding.set_apart(*own, sharding.edges(flags)) for own in zip(blocks, flags, strict=True)]
    assert shards == [([[0, 1], [2], [3]], set()), ([[4, 5], [0], [1]], {1, 2})]
    assert sharding.find_padding([[[0, 1], [2, 3]], [[0, 1], [2, 3]]], 4) is None
    assert sharding.find_padding(blocks, 7) is None


def test_samplers_that_shard_in_their_own_way_are_recognised():
    dropping = DistributedSampler(range(10), 3, 0, drop_last=True)
    loader = DataLoader(range(10), batch_sampler=BatchSampler(dropping, 2, False))
    assert sharding_sampler(loader) is dropping
    assert not can_unpad(loader, 0, 3)
    assert not can_unpad(numbers(10, sampler=DistributedSampler(range(10), 2, 0)), 0, 4)
    assert sharding_sampler(numbers(10, shuffle=True)) is None


def test_an_order_of_tensor_indices_is_cheap_to_send():
    class Channel:
        def broadcast(self, call, order):
            self.sent = pickle.dumps(order)
            return pickle.loads(self.sent)

    ours, channel = EvaluationSampler(numbers(500, 500, sampler=torch.arange(500)), 1, 2, False, None), Channel()
    ours.agree(channel)
    assert list(ours) == [list(range(1, 500, 2))]
    assert len(channel.sent) < 8 * 500


def test_an_endless_sampler_ends_at_the_limit():
    dealt = samplers(numbers(100, 2, sampler=itertools.count()), 2, limit=2)
    assert list(dealt[1]) == [[1, 3], [5, 7]]
    with pytest.raises(TypeError):
        len(dealt[0])
