"""Trains through ``DataParallel`` in a plain loop, with no Trainer."""

import torch

from lightning_coll import collectives, ranks
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.options import ParallelOptions
from tests.harness import current_backend, run_ranks
from tests.parallel.models import batch


def on_ranks(function, world, *args, backend="gloo"):
    """As ``run_ranks``, with the ranks connected."""

    def connected():
        with collectives.init(current_backend(), timeout_s=120):
            return function(*args)

    return run_ranks(connected, world, backend=backend)


def build(module, options):
    """Inside a rank. The module's ``loss`` becomes its forward pass, which is what torch's wrapper calls."""
    device = ranks.get_device() if current_backend() == "nccl" else torch.device("cpu")
    module.to(device).forward = module.loss
    optimizers = [module.make_optimizer(module.parameters())]
    return DataParallel(module, optimizers, ParallelOptions(**{"bucket_mb": 0.004} | options), device)


def take_steps(parallel, batches, first=0, accumulate=1, clip_norm=None, clip_value=None):
    """Train on this rank's batches from ``first`` to ``batches``. Returns each step's norm after clipping."""
    (optimizer,), norms = parallel.optimizers, []
    rank, world = ranks.get_global_rank(), ranks.get_world_size()
    divisor = accumulate * (world if parallel.options.invariant else 1)

    def backward(i):
        loss = parallel.model([tensor.to(parallel.device) for tensor in batch(i * world + rank)])
        loss = parallel.loss_or_stand_in(loss) / divisor
        if not i % accumulate:
            optimizer.zero_grad()
        parallel.backward(loss)
        return loss

    def closure():
        loss = backward(i)
        if clip_norm or clip_value:
            parallel.clip(optimizer, clip_norm or clip_value, by_value=not clip_norm)
        return loss

    for i in range(first, batches):
        parallel.begin_batch(opens_window=not i % accumulate)
        with parallel.local_steps(lambda: first // accumulate + len(norms)):
            if (i + 1) % accumulate == 0 or i + 1 == batches:
                parallel.step(optimizer, closure)
                norms.append(parallel.grad_norm().item())
            else:
                with parallel.no_sync():
                    backward(i)
    return norms


def train(module, options, batches=6, **case):
    with build(module, options) as parallel:
        take_steps(parallel, batches, **case)
    return parallel


def save(parallel, path):
    states = [parallel.optimizer_state(optimizer) for optimizer in parallel.optimizers]
    checkpoint = parallel.module_state(), states, parallel.state_dict(states)
    if ranks.get_global_rank() == 0:
        torch.save(checkpoint, path)
    collectives.barrier()


def load(parallel, path):
    weights, states, state = torch.load(path, "cpu", weights_only=True)
    parallel.module.load_state_dict(weights)
    parallel.load_state_dict(state, states, weights)
