"""What no CPU can show."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_coll.callbacks import NonFiniteGuard
from tests.gradients.models import MODES, Net, fit, momentum, weights
from tests.gradients.parity import STRATEGIES, assert_parity
from tests.gradients.test_drop_in import Normed
from tests.harness import run_ranks


def test_sync_batch_norm_matches_the_global_batch(backend):
    def scenario(fit):
        module = Normed()
        fit(module, sync_batchnorm=True)
        return weights(module)

    assert_parity(scenario, backend=backend)


class Recurrent(Net):
    """cuDNN keeps these weights in a flat buffer of its own."""

    def __init__(self):
        super().__init__(momentum)
        self.rnn = nn.GRU(10, 10).double()

    def loss(self, batch):
        return super().loss((self.rnn(batch[0][None])[0][0], *batch[1:]))


def test_cudnn_rnn(backend):
    def scenario(fit):
        module = Recurrent()
        fit(module)
        return weights(module)

    assert_parity(scenario, backend=backend)


class NeverWaits(Net):
    def loss(self, batch):
        return self.last(self.first(batch[0])).square().mean()

    def transfer_batch_to_device(self, batch, device, _):
        return [tensor.pin_memory().to(device, non_blocking=True) for tensor in batch]


class ForbidWaits(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 4 <= trainer.global_step < 8 else "default")


INVARIANT = [{"grad_sync": mode, "deterministic": "invariant", "micro_batches_per_step": 2} for mode in MODES]


@pytest.mark.parametrize("strategy", [*STRATEGIES, *INVARIANT, {"compression": "fp16"}], ids=str)
def test_a_steady_step_never_waits_for_the_gpu(strategy, backend):
    def train():
        callbacks = [NonFiniteGuard(), ForbidWaits()]
        options = {"use_distributed_sampler": "deterministic" in strategy, "gradient_clip_val": 1.0}
        return fit(NeverWaits(), strategy, batches=20, max_steps=10, callbacks=callbacks, **options).global_step

    assert run_ranks(train, 2, backend=backend) == [10, 10]
