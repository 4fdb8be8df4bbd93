"""A sharded run's checkpoint is an ordinary one, and any ordinary one can be sharded."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch

from tests.harness import make_trainer, run_ranks
from tests.parallel.models import Net, adamw, assert_close, fit, own_batches, plain_loop, weights
from tests.parallel.test_drop_in import Finetuned

SHARDED = {"grad_sync": "reduce_scatter"}


class Strided(Net):
    def __init__(self, optimizer=adamw):
        super().__init__(optimizer)
        self.first.weight = torch.nn.Parameter(self.first.weight.detach().T.contiguous().T)


def run(strategy, world, epochs, optimizer, resume=None, save=None, backend="gloo"):
    """Every world size takes the same global batches, six to a step."""

    def train():
        module = Strided(optimizer)
        options = {"max_epochs": epochs, "accumulate_grad_batches": 6 // world, "use_distributed_sampler": False}
        own = pl.strategies.DDPStrategy(find_unused_parameters=True) if strategy == "stock" else strategy
        trainer = make_trainer(own, **options)
        trainer.fit(module, own_batches(12 // world), ckpt_path=resume)
        if save:
            trainer.save_checkpoint(save)
        return weights(module)

    return run_ranks(train, world, backend=backend)[-1]


@pytest.mark.parametrize(
    "optimizer",
    [adamw, pytest.param(partial(torch.optim.Adagrad, initial_accumulator_value=0.1), marks=pytest.mark.slow)],
)
def test_a_run_passes_through_modes_world_sizes_and_stock_ddp(optimizer, backend):
    stock_backend = "gloo" if backend == "strict" else backend
    run(SHARDED | {"bucket_mb": 0.004}, 3, 1, optimizer, save="1.ckpt", backend=backend)
    run("stock", 2, 2, optimizer, "1.ckpt", "2.ckpt", stock_backend)
    run(SHARDED, 2, 3, optimizer, "2.ckpt", "3.ckpt", backend)
    run(SHARDED | {"bucket_mb": 0.01}, 3, 4, optimizer, "3.ckpt", "4.ckpt", backend)
    result = run({"grad_sync": "all_reduce"}, 1, 5, optimizer, "4.ckpt", backend=backend)

    module = Strided(optimizer)
    kept = optimizer(module.parameters())
    module.make_optimizer = lambda _: kept
    for epoch in range(1, 6):
        plain_loop(module, 1, batches=12, accumulate=6)
        if epoch < 5:
            saved = torch.load(f"{epoch}.ckpt", map_location="cpu", weights_only=True)
            assert_close(saved["optimizer_states"][0]["state"], kept.state_dict()["state"], case=epoch)
            assert all(t.untyped_storage().nbytes() == t.nbytes for t in saved["state_dict"].values())
    assert_close(result, weights(module))


def finetune(epochs, resume=None):
    module = Finetuned()
    unfreeze = pl.callbacks.BackboneFinetuning(1, train_bn=False)
    trainer = fit(module, SHARDED, max_epochs=epochs, callbacks=[unfreeze], ckpt_path=resume)
    trainer.save_checkpoint(f"{epochs}.ckpt")
    return trainer.strategy.state_digest()


def test_finetuning_resumes_exactly_before_and_after_unfreezing():
    digests = run_ranks(
        lambda: [finetune(3), finetune(1), finetune(2), finetune(3, "1.ckpt"), finetune(3, "2.ckpt")], 3
    )
    whole, first, second, *resumed = digests[0]
    assert resumed == [whole, whole]
    assert len({whole, first, second}) == 3
