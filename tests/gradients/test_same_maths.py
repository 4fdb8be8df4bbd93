"""Each exact mode trains as a plain one-process loop over the global batch does."""

import lightning.pytorch as pl
import pytest

from lightning_coll import ranks
from tests.gradients.models import Net, adamw, assert_close, fit, momentum, plain_loop, weights
from tests.harness import run_ranks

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


def train(strategies):
    results = {}
    for name in strategies:
        for number, (optimizer, case) in enumerate(CASES):
            # Each rank draws other weights: rank 0's must win.
            module, norms = Net(optimizer, seed=ranks.get_global_rank()), Norms()
            trainer = fit(
                module,
                STRATEGIES[name],
                BATCHES,
                callbacks=[norms],
                accumulate_grad_batches=case.get("accumulate", 1),
                gradient_clip_val=case.get("clip_norm") or case.get("clip_value"),
                gradient_clip_algorithm="value" if "clip_value" in case else "norm",
            )
            state = trainer.strategy.optimizer_state(trainer.optimizers[0])["state"]
            results[name, number] = weights(module), state, [norm for step, norm in norms.by_step.items() if step]
    return results


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_modes_match_a_plain_loop(world, backend):
    # torch's wrapper calls into the backend from C++, which the strict one does not serve.
    strategies = [name for name in STRATEGIES if name != "torch_ddp" or backend != "strict"]
    results = run_ranks(train, world, strategies, backend=backend)
    for number, (make_optimizer, case) in enumerate(CASES):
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
