"""The core in a plain loop: its state, its steps, and what it leaves behind."""

import pickle

import pytest
import torch
from torch import nn

from lightning_coll import CollError, ConfigError, collectives
from lightning_coll.engines.parallel import buckets
from tests.parallel.core import build, load, on_ranks, save, take_steps, train
from tests.parallel.models import MODES, Net, assert_close, momentum, plain_loop, weights

SHARDED = {"grad_sync": "reduce_scatter"}
LOCAL = {"grad_sync": "local_sgd", "sync_every": 3, "outer_lr": 0.7, "outer_momentum": 0.9}
RESUMABLE = [
    {},
    SHARDED,
    SHARDED | {"overlap_param_gather": True, "compression": "fp16"},
    {"compression": "powersgd"},
    {"grad_sync": "torch_ddp"},
    LOCAL,
    LOCAL | {"sites": ["pair"]},
]


def test_every_mode_resumes_exactly():
    def digests(options):
        with build(Net(), options) as whole:
            take_steps(whole, 4)
            save(whole, "4.ckpt")  # between two averages of local SGD
            take_steps(whole, 7, first=4)
        with build(Net(seed=1), options) as resumed:
            load(resumed, "4.ckpt")
            take_steps(resumed, 7, first=4)
        return whole.state_digest(), resumed.state_digest()

    def run():
        collectives.groups.create("pair", [0, 2])
        return [digests(options) for options in RESUMABLE]

    for options, (whole, resumed) in zip(RESUMABLE, on_ranks(run, 3)[0], strict=True):
        assert whole == resumed, options


def normed():
    module = Net().float()
    module.first = nn.Sequential(module.first, nn.BatchNorm1d(37))
    return module


def test_invariant_bits_are_the_same_on_any_world_size(backend):
    def digests(world):
        case = {"batches": 24 // world, "accumulate": 12 // world, "clip_norm": 0.1}
        return {train(normed(), {"grad_sync": mode, "invariant": True}, **case).state_digest() for mode in MODES}

    assert len({d for world in (1, 2, 3) for d in on_ranks(digests, world, world, backend=backend)[0]}) == 1


def test_buckets_of_large_tensors_are_filled_alike():
    def run():
        buckets._SMALL_TENSOR = 1
        return [weights(train(Net(), {"grad_sync": mode}, accumulate=2).module) for mode in MODES]

    expected = Net()
    plain_loop(expected, 2, accumulate=2)
    assert_close(on_ranks(run, 2), [[weights(expected)] * 2] * 2)


def test_a_veto_skips_the_step():
    def run(mode):
        with build(Net(momentum), {"grad_sync": mode}) as parallel:
            take_steps(parallel, 2)
            parallel.vetoes.append(lambda _: True)
            take_steps(parallel, 3, first=2)
        return weights(parallel.module)

    expected = Net(momentum)
    plain_loop(expected, 2, batches=2)
    assert_close(on_ranks(lambda: [run(mode) for mode in MODES], 2), [[weights(expected)] * 2] * 2)


def test_after_close_it_pickles_and_still_gives_its_state():
    def run():
        with build(Net(), {"compression": "powersgd"}) as parallel:
            take_steps(parallel, 2)
            before = parallel.state_dict([])
        return before, pickle.loads(pickle.dumps(parallel)).state_dict([])

    before, after = on_ranks(run, 2)[0]
    assert after["buckets"] == before["buckets"]
    assert len(before["powersgd"]["errors"]) == 2
    assert_close(after["powersgd"], before["powersgd"], 0)


def test_a_placeholder_that_outlives_the_run_says_so():
    def run():
        with build(Net(), SHARDED) as parallel:
            take_steps(parallel, 1)
            kept = parallel.module.last.weight.grad
        with pytest.raises(CollError, match=r"Rank \d: .* its values are gone"):
            kept.sum()
        return True

    assert on_ranks(run, 2) == [True, True]


def test_error_feedback_refuses_a_scaled_loss():
    with pytest.raises(ConfigError, match="GradScaler must not rescale them"):
        build(Net(), {"compression": "powersgd"}).setup_optimizers(scales_loss=True)


def test_a_lone_process_needs_no_process_group():
    expected = Net()
    plain_loop(expected, 1, clip_norm=0.3)
    for mode in MODES:
        parallel = train(Net(), {"grad_sync": mode}, clip_norm=0.3)
        assert_close(weights(parallel.module), weights(expected))
        assert parallel.optimizer_state(parallel.optimizers[0])["state"][0]["step"] == torch.tensor(6)
