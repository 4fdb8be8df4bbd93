"""Every rank's share, built in one process."""

import itertools
import pickle

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_coll.engines.evaluation.shares import Share, can_unpad, deal_batches, deal_samples, sharding_sampler
from tests.metrics.scripted import numbers


def shares(loader, world, keep_last=False, limit=None):
    return [Share(loader, rank, world, keep_last, limit) for rank in range(world)]


def test_the_rank_that_is_one_batch_short_halves_its_last():
    assert [deal_samples(range(9), 4, rank, 2) for rank in range(2)] == [[[0, 2, 4, 6], [8]], [[1, 3], [5, 7]]]


def test_samples_count_once_in_equally_many_batches_wherever_that_is_possible():
    for count, size, world in itertools.product(range(45), range(1, 7), range(1, 6)):
        dealt = shares(numbers(count, size), world)
        batches = [list(share) for share in dealt]
        assert sorted(i for own in batches for batch in own for i in batch) == list(range(count))
        assert all(0 < len(batch) <= size for own in batches for batch in own)
        assert {len(share) for share in dealt} == {len(batches[0])}
        possible = any(rounds * world <= count <= rounds * world * size for rounds in range(count + 1))
        assert (len({len(own) for own in batches}) == 1) == possible, (count, size, world)


def test_custom_batches_are_only_ever_split():
    for sizes, world in itertools.product(itertools.product([1, 2, 5], repeat=4), range(1, 7)):
        batches = [[(number, i) for i in range(size)] for number, size in enumerate(sizes)]
        dealt = [deal_batches(batches, rank, world) for rank in range(world)]
        pieces = [batch for own in dealt for batch in own]
        assert sorted(item for batch in pieces for item in batch) == [item for batch in batches for item in batch]
        assert all(len({number for number, _ in batch}) == 1 for batch in pieces)
        assert len(pieces) == min(sum(sizes), -(-4 // world) * world)


@pytest.mark.parametrize(("keep_last", "expected"), [(False, 8), (True, 11)])
def test_drop_last_drops_what_one_process_would(keep_last, expected):
    dealt = shares(numbers(11, 4, drop_last=True), 3, keep_last)
    assert sorted(i for share in dealt for batch in share for i in batch) == list(range(expected))


def test_a_distributed_sampler_keeps_its_order_and_loses_its_padding():
    for rank in range(3):
        sampler = DistributedSampler(range(10), 3, rank, shuffle=True, seed=5)
        sampler.set_epoch(2)
        loader = numbers(10, 2, sampler=sampler)
        assert can_unpad(loader, rank, 3)
        assert [i for batch in Share(loader, rank, 3, False, None) for i in batch] == list(sampler)[: 4 - (rank > 0)]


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

    share, channel = Share(numbers(500, 500, sampler=torch.arange(500)), 1, 2, False, None), Channel()
    share.agree(channel)
    assert list(share) == [list(range(1, 500, 2))]
    assert len(channel.sent) < 8 * 500


def test_an_endless_sampler_ends_at_the_limit():
    dealt = shares(numbers(100, 2, sampler=itertools.count()), 2, limit=2)
    assert list(dealt[1]) == [[1, 3], [5, 7]]
    with pytest.raises(TypeError):
        len(dealt[0])
