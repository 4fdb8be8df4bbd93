"""Sharding by whole tensors, against a plain loop and against the replicated run."""

from collections import ChainMap
from itertools import cycle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_coll import ranks
from lightning_coll.engines.parallel import owner_gather
from lightning_coll.engines.parallel.sharded_state import is_sharded
from tests.parallel import core
from tests.parallel.models import Net, assert_close, plain_loop, weights
from tests.parallel.test_sharded_checkpoints import Strided
from tests.parallel.whole_optimizers import KINDS, WHOLE, Flagged, Pair, Preconditioned, adafactor, muon


def held(optimizer):
    return getattr(optimizer.state, "held", optimizer.state)


def held_bytes(optimizer):
    entries = [entry for part in getattr(optimizer, "parts", [optimizer]) for entry in held(part).values()]
    tensors = {id(x): x for x in tree_leaves(entries) if torch.is_tensor(x) and x.dim()}
    return sum(x.nbytes for x in tensors.values())


def test_weights_and_state_are_those_of_a_plain_loop(backend):
    variants = [
        ({}, {}),
        ({"overlap_param_gather": True, "bucket_mb": 1}, {"accumulate": 2, "clip_norm": 0.3}),
        ({"shard_gradients": False}, {"accumulate": 2, "clip_value": 0.01}),
    ]
    cases = list(zip(KINDS, cycle(variants)))

    def train(kind, options, case):
        module = Strided(kind)
        (optimizer,) = core.train(module, WHOLE | options, 4, **case).optimizers
        assert is_sharded(optimizer)
        return weights(module), held_bytes(optimizer), optimizer.state_dict()

    def train_all():
        owner_gather._MESSAGE_BYTES = 2**14
        return [train(kind, *variant) for kind, variant in cases]

    for (kind, (options, case)), *results in zip(cases, *core.on_ranks(train_all, 3, backend=backend), strict=True):
        module = Strided(kind)
        optimizer, _ = plain_loop(module, 3, 4, **case)
        assert sum(size for _, size, _ in results) == held_bytes(optimizer)
        for result, _, saved in results:
            assert_close(result, weights(module), case=(kind, options))
            assert_close(result, results[0][0], 0)
            assert_close(saved["state"], optimizer.state_dict()["state"], case=(kind, options))
            assert saved["param_groups"] == optimizer.state_dict()["param_groups"]


@pytest.mark.slow
def test_the_invariant_mode_has_the_replicated_bits_on_any_number_of_ranks():
    def digests(options):
        found = []
        for kind in KINDS:
            with core.build(Strided(kind).float(), options | {"invariant": True}) as parallel:
                accumulate = 6 // ranks.get_world_size()
                core.take_steps(parallel, 2 * accumulate, accumulate=accumulate, clip_norm=0.3)
                found.append(parallel.state_digest())
        return found

    replicated, alone = core.on_ranks(lambda: [digests({}), digests(WHOLE)], 1)[0]
    assert len(set(replicated)) == len(KINDS)
    assert replicated == alone == core.on_ranks(digests, 2, WHOLE)[0] == core.on_ranks(digests, 3, WHOLE)[0]


class Blocks(Net):
    """Has a transformer's shapes."""

    def __init__(self, optimizer, layers=2):
        super().__init__(optimizer)
        del self.middle, self.twin, self.rare, self.unused, self.frozen
        sizes = [(37, 111), (111, 37), (37, 37), (37, 148), (148, 37)] * layers
        self.body = nn.Sequential(*(nn.Linear(*size) for size in sizes)).double()

    def loss(self, batch):
        return (self.last(self.body(self.first(batch[0].to(self.dtype)))) - batch[1].to(self.dtype)).square().mean()


def test_no_rank_of_three_holds_much_more_than_a_third_of_the_state():
    def sizes():
        return [
            held_bytes(core.train(Blocks(kind), WHOLE, 1).optimizers[0]) for kind in (muon, adafactor, Flagged, Pair)
        ]

    for shares in zip(*core.on_ranks(sizes, 3), strict=True):
        assert max(shares) <= 0.45 * sum(shares)


class Single(Net):
    def __init__(self, optimizer, dtype):
        super().__init__(optimizer)
        self.requires_grad_(False)
        self.only = nn.Parameter(torch.randn(13, 10, dtype=dtype))

    def loss(self, batch):
        return (batch[0].to(self.only.dtype) @ self.only.T - 1).abs().square().mean()


def test_ranks_may_own_nothing(backend):
    cases = [(muon, torch.float64), (Flagged, torch.float64), (Preconditioned, torch.complex128)]

    def train(kind, dtype):
        module = Single(kind, dtype)
        parallel = core.train(module, WHOLE, 2)
        return weights(module), held_bytes(parallel.optimizers[0])

    everyone = core.on_ranks(lambda: [train(*case) for case in cases], 4, backend=backend)
    for case, *results in zip(cases, *everyone, strict=True):
        plain_loop(module := Single(*case), 4, 2)
        assert [size > 0 for _, size in results] == [True, False, False, False]
        for result, _ in results:
            assert_close(result, weights(module), case=case)


@pytest.mark.slow
def test_a_resumed_run_has_the_digest_of_an_unbroken_one():
    def digests(kind):
        with core.build(Strided(kind), WHOLE) as parallel:
            core.take_steps(parallel, 2)
            core.save(parallel, "two.pt")
            core.take_steps(parallel, 4, first=2)
        with core.build(Strided(kind), WHOLE) as resumed:
            core.load(resumed, "two.pt")
            core.take_steps(resumed, 4, first=2)
        return parallel.state_digest(), resumed.state_digest()

    for whole, resumed in core.on_ranks(lambda: list(map(digests, KINDS)), 3)[0]:
        assert whole == resumed


def test_user_code_may_edit_the_state_and_thaw_parameters():
    def meddle(module, optimizer):
        module.frozen.requires_grad_(True)
        optimizer.add_param_group({"params": [module.frozen.weight], "use_muon": True})
        optimizer.state[module.last.weight]["mean"].mul_(3)
        del optimizer.state[module.middle.weight]

    def train(options):
        with core.build(module := Net(Flagged), options) as parallel:
            core.take_steps(parallel, 2)
            meddle(module, parallel.optimizers[0])
            core.take_steps(parallel, 4, first=2)
        return weights(module), module.frozen.weight in held(parallel.optimizers[0])

    results = core.on_ranks(lambda: (*train(WHOLE), train({})[0]), 3)
    assert sum(holds for _, holds, _ in results) == 1
    for result, _, expected in results:
        assert_close(result, expected)


class Rebinding(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None):
        if closure:
            closure()
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.data = param.data - 0.1 * param.grad


def test_an_elementwise_optimizer_too_may_assign_new_data():
    def train():
        core.train(module := Net(Rebinding), WHOLE | {"elementwise_optimizers": ["Rebinding"]}, 2)
        return weights(module)

    plain_loop(module := Net(Rebinding), 2, 2)
    assert_close(core.on_ranks(train, 2), [weights(module)] * 2)


class Aliasing(Pair):
    def __init__(self, params):
        super().__init__(params)
        self.state = ChainMap(*(part.state for part in self.parts))


def test_a_wrapper_that_would_see_only_shards_runs_replicated():
    def train():
        parallel = core.train(Net(Aliasing), WHOLE | {"whole_tensor_optimizers": ["Aliasing"]}, 1)
        return len(parallel.optimizers[0].state)

    assert core.on_ranks(train, 2) == [len(plain_loop(Net(Aliasing), 2, 1)[0].state)] * 2


def test_compressed_updates_leave_equal_replicas():
    def train():
        core.train(module := Net(adafactor).float(), WHOLE | {"compression": "fp16"}, 3)
        return weights(module)

    first, *others = core.on_ranks(train, 3)
    plain_loop(module := Net(adafactor).float(), 3, 3)
    assert_close(first, weights(module), 1e-4)
    assert_close(others, [first] * 2, 0)


class Failing(Flagged):
    def step(self, closure=None):
        super().step(closure)
        raise FloatingPointError


def test_a_step_that_raises_leaves_whole_groups_and_parameters():
    def check():
        with core.build(module := Net(Failing), WHOLE | {"whole_tensor_optimizers": ["Failing"]}) as parallel:
            (optimizer,) = parallel.optimizers
            before = [[(id(param), param.shape) for param in group["params"]] for group in optimizer.param_groups]
            with pytest.raises(FloatingPointError):
                core.take_steps(parallel, 1)
            assert [[(id(p), p.shape) for p in group["params"]] for group in optimizer.param_groups] == before
            assert all(param.untyped_storage().nbytes() == param.nbytes for param in module.parameters())

    core.on_ranks(check, 2)


class Mixed(Net):
    """Has gradients so small that Adafactor's ``eps`` matters, and tensors of two dtypes."""

    def __init__(self):
        super().__init__(adafactor)
        self.narrow = nn.Parameter(torch.ones(3))

    def loss(self, batch):
        return 1e-7 * (super().loss(batch) + self.narrow.sum())


def test_adafactor_keeps_its_eps_in_a_group_of_two_dtypes():
    def train(options):
        core.train(module := Mixed(), options, 2)
        return weights(module)

    assert_close(*core.on_ranks(lambda: [train(WHOLE), train({})], 2)[0])
