"""Each exact mode trains as a plain one-process loop over the global batch does."""

from itertools import product

import lightning.pytorch as pl
import pytest

from lightning_coll import ranks
from lightning_coll.engines.parallel.replicas import to_host
from tests.harness import run_ranks
from tests.parallel.core import build, on_ranks, take_steps
from tests.parallel.models import Net, adamw, assert_close, fit, momentum, plain_loop, weights

STRATEGIES = {
    "all_reduce": {"grad_sync": "all_reduce"},
    "zero2": {"grad_sync": "reduce_scatter"},
    "zero1": {"grad_sync": "reduce_scatter", "shard_gradients": False},
    "overlap": {"grad_sync": "reduce_scatter", "overlap_param_gather": True},
    "one_bucket": {"grad_sync": "reduce_scatter", "bucket_mb": 25},
    "torch_ddp": {"grad_sync": "torch_ddp"},
}
CASES = [
    (adamw, {}),
    (adamw, {"accumulate": 2, "clip_norm": 0.3}),
    (momentum, {"accumulate": 3, "clip_value": 0.01}),
    (momentum, {"clip_norm": 0.3}),
]
BATCHES = 7  # the last window of accumulation is short


class Norms(pl.Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_end(self, trainer, *_):
        self.by_step.setdefault(trainer.global_step, trainer.strategy.grad_norm().item())


def in_a_plain_loop(module, options, case):
    with build(module, options) as parallel:
        norms = take_steps(parallel, BATCHES, **case)
    return parallel.optimizer_state(parallel.optimizers[0]), norms


def in_a_trainer(module, options, case):
    norms = Norms()
    trainer = fit(
        module,
        options,
        BATCHES,
        callbacks=[norms],
        accumulate_grad_batches=case.get("accumulate", 1),
        gradient_clip_val=case.get("clip_norm") or case.get("clip_value"),
        gradient_clip_algorithm="value" if "clip_value" in case else "norm",
    )
    state = trainer.strategy.optimizer_state(trainer.optimizers[0])
    return state, [norm for step, norm in norms.by_step.items() if step]


def check(launch, train, world, backend, cases):
    # torch's wrapper calls into the backend from C++, which the strict one does not serve.
    strategies = [name for name in STRATEGIES if name != "torch_ddp" or backend != "strict"]

    def train_each():
        results = {}
        for name, (number, (optimizer, case)) in product(strategies, enumerate(cases)):
            module = Net(optimizer, seed=ranks.get_global_rank())  # each rank draws other weights: rank 0's must win
            saved, norms = train(module, STRATEGIES[name], case)
            results[name, number] = weights(module), to_host(saved["state"]), norms
        return results

    results = launch(train_each, world, backend=backend)
    for number, (make_optimizer, case) in enumerate(cases):
        module = Net(make_optimizer)
        optimizer, norms = plain_loop(module, world, BATCHES, **case)
        for name in strategies:
            label = f"{name}, {case}"
            first, state, _ = results[0][name, number]
            assert_close(first, weights(module), case=label)
            assert_close(state, optimizer.state_dict()["state"], case=label)  # an unused parameter has none
            for result in results:
                assert_close(result[name, number][0], first, 0, label)
                assert_close(result[name, number][2], norms, case=label)


@pytest.mark.parametrize("world", [1, 3, *(pytest.param(world, marks=pytest.mark.slow) for world in (2, 4))])
def test_modes_match_a_plain_loop(world, backend):
    check(on_ranks, in_a_plain_loop, world, backend, CASES)


def test_so_they_do_in_a_trainer(backend):
    check(run_ranks, in_a_trainer, 2, backend, CASES[1:3])
