import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from lightning_coll.strategy.internals import batch_timing
from lightning_coll.strategy.patches import Patches
from tests.harness import run_ranks


def test_the_wrapper_spans_one_training_batch_and_knows_the_loggers_step():
    events = []

    class Model(BoringModel):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            events.append("data" if self.training else "validation")
            return batch

        def on_train_batch_end(self, *_):
            events.append("end")

    def wrapper(advance, *args):
        events.append("start")
        advance(*args)
        events.append(batch_timing.logger_step(trainer))

    def run():
        batch_timing.wrap_training_batch(Patches(), trainer, wrapper)
        batch_timing.wrap_after_batch(Patches(), trainer, lambda run, *args: events.append("after") or run(*args))
        batch_timing.on_batch_ready(Patches(), trainer, lambda: trainer.training and events.append("ready"))
        batch_timing.around_fetch(Patches(), trainer, lambda: events.append("fetch"), lambda: events.append("got"))
        trainer.fit(Model())
        return events

    limits = {"max_epochs": 1, "limit_train_batches": 3, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(accelerator="cpu", accumulate_grad_batches=2, barebones=True, **limits)
    batch = ("start", "fetch", "got", "data", "ready", "end")
    batches = [event for step in (None, 0, 1) for event in (*batch, step, "after")]
    assert run_ranks(run, 1) == [[*batches, "validation"]]


def test_the_action_runs_after_the_last_gradient_and_before_the_wrapper_has_the_average():
    def run():
        dist.init_process_group("gloo")
        wrapper, seen = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False)), []
        loss = wrapper(torch.tensor([[2.0 * dist.get_rank()]])).sum()
        batch_timing.when_gradients_are_computed(loss, lambda: seen.append(wrapper.module.weight.grad.item()))
        loss.backward()
        hooked = [batch_timing.has_comm_hook(wrapper)]
        wrapper.register_comm_hook(None, allreduce_hook)
        return [*seen, wrapper.module.weight.grad.item()], [*hooked, batch_timing.has_comm_hook(wrapper)]

    assert run_ranks(run, 2) == [([0.0, 1.0], [False, True]), ([2.0, 1.0], [False, True])]


def test_the_buffers_change_inside_the_wrapped_broadcast():
    def run():
        dist.init_process_group("gloo")
        wrapper, seen = DistributedDataParallel(torch.nn.BatchNorm1d(1)), []
        mean = wrapper.module.running_mean.fill_(dist.get_rank() + 1)

        def look(broadcast):
            seen.append(mean.item())
            broadcast()
            seen.append(mean.item())

        batch_timing.wrap_buffer_broadcast(Patches(), wrapper, look)
        wrapper(torch.ones(2, 1))
        return seen

    assert run_ranks(run, 2) == [[1, 1], [2, 1]]
