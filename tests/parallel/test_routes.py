"""Owners of whole tensors, and the all-to-alls that reach them, worked out for every rank in one process."""

import random
from collections import Counter

import pytest
import torch
from torch import optim

from lightning_coll.engines.parallel.buckets import Buckets
from lightning_coll.engines.parallel.routes import plan


def lay_out(params, rank, world, bucket_mb=None):
    buckets, optimizer = Buckets(bucket_mb, rank, world, world), optim.Adafactor(params)
    buckets.keep_whole(optimizer)
    buckets.add(params)
    owners = buckets.owners_of(optimizer)
    return list(buckets), owners, plan(list(buckets), owners, rank, world)


@pytest.mark.parametrize("seed", range(12))
def test_each_tensor_reaches_its_owner_whole(seed):
    draw = random.Random(seed)
    world = draw.choice([1, 2, 3, 7, 16])
    shapes = [[draw.choice([1, 8, 9, 40]) for _ in range(draw.randint(0, 2))] for _ in range(draw.randint(1, 25))]
    params = [torch.randn(shape, dtype=draw.choice([torch.float32, torch.float64])) for shape in shapes]
    ranks = [lay_out(params, rank, world, 0.01) for rank in range(world)]

    def shard(bucket):
        flat = bucket.zeros()
        torch._foreach_copy_(bucket.views(flat), bucket.params)
        return bucket.shard_of(flat)

    arrived = Counter()
    for routes in zip(*(routes for *_, routes in ranks), strict=True):
        sent = [torch.cat([torch.empty(0), *(shard(b)[piece] for b, piece in route.pieces)]) for route in routes]
        sent = [flat.split(route.to_owners) for flat, route in zip(sent, routes, strict=True)]
        for rank, route in enumerate(routes):
            assert [len(parts[rank]) for parts in sent] == route.from_shards
            received = torch.cat([parts[rank] for parts in sent]).split(route.own_sizes)
            for (bucket, i), flat in zip(route.own, received, strict=True):
                assert torch.equal(bucket.shaped(i, flat), bucket.params[i])
                arrived[bucket.params[i], rank] += 1
    for rank, (buckets, owners, _) in enumerate(ranks):
        for bucket in buckets:
            for param, owned in zip(bucket.params, bucket.owned, strict=True):
                assert arrived[param, rank] == (owners[param] == rank and len(owned) < param.numel())
    loads = [sum(p.nbytes for p in params if p.dim() > 1 and owners[p] == rank) for rank in range(world)]
    assert max(loads) - min(loads) <= max(param.nbytes for param in params)


@pytest.mark.parametrize(("world", "most_routes"), [(8, 13), (64, 2), (512, 1)])
def test_a_large_model_takes_few_all_to_alls_and_no_padding(world, most_routes):
    width = 2048
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * 24
    params = [torch.empty(shape, device="meta") for shape in shapes]
    total, largest = sum(param.numel() for param in params), 4 * width**2
    for rank in (0, world // 2, world - 1):
        buckets, _, routes = lay_out(params, rank, world)
        assert len(routes) <= most_routes < len(buckets)
        assert sum(sum(route.to_owners) for route in routes) <= 1.001 * total / world
        assert sum(sum(route.from_shards) for route in routes) <= max(total / world * 1.2, largest)


def test_the_rank_that_has_fewest_matrices_does_not_get_all_the_vectors():
    matrices, vectors = [torch.empty(64, 64) for _ in range(5)], [torch.empty(64) for _ in range(5)]
    _, owners, _ = lay_out(matrices + vectors, 0, 3)
    for params in (matrices, vectors):
        assert sorted(Counter(owners[param] for param in params).values()) == [1, 2, 2]
