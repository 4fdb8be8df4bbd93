"""``micro_batches_per_step`` on world sizes that do not divide it."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.data.kit import Model, Samples, SaveAt, Validated, fit, logged, shuffled, with_text, world
from tests.harness import run_ranks

M = 5
INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": M}


def digest(path=None, grad_sync="all_reduce", loader=lambda: shuffled(33), strategy=None, **options):
    strategy = INVARIANT | {"grad_sync": grad_sync} | (strategy or {})
    return fit(Model(loader), path, strategy, gradient_clip_val=0.5, **options).strategy.state_digest()


def test_every_world_size_has_the_same_bits_and_resumes_every_other(backend):
    def run(*files):
        saver = SaveAt(f"{world()}")
        whole = digest(callbacks=[saver]), digest(grad_sync="reduce_scatter")
        return {*whole, *(digest(f"{w}-on_train_batch_end-{n}.ckpt", "reduce_scatter") for w, n in files)}

    (expected,) = run_ranks(run, 1, backend=backend)
    assert len(expected) == 1
    # After a step, within one, at the first epoch's end, and in the second epoch.
    assert run_ranks(run, 3, (1, 4), (3, 2), (1, 14), backend=backend) == [expected] * 3
    assert run_ranks(run, 2, (3, 3), (3, 8), backend=backend) == [expected] * 2
    assert run_ranks(lambda: {digest("2-on_train_batch_end-5.ckpt")}, 1, backend=backend) == [expected]
