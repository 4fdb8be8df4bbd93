"""User code sees and changes whole gradients and optimizer state wherever it asks, or is told why not."""

import copy
import pickle
import time
from collections import defaultdict
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_coll import CollError, ranks
from lightning_coll.callbacks import default_callbacks
from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel import all_ranks
from lightning_coll.engines.parallel.sharded_state import is_sharded
from tests.harness import launch, make_trainer, run_ranks
from tests.parallel.models import Net, adamw, assert_close, batch, fit, fit_alone, momentum, weights
from tests.versions import optional_averaging

SHARDED = {"grad_sync": "reduce_scatter"}
INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": 6}


class Meddler(Net):
    """Calls ``meddle(self, index)`` at the end of each batch, and keeps what that returns."""

    reads_gradients = False

    def __init__(self, meddle, optimizer=momentum):
        super().__init__(optimizer)
        self.meddle, self.seen = meddle, []

    def on_train_batch_end(self, _output, batch, index):
        self.batch = batch
        self.seen.append(self.meddle(self, index))


def read(module, _):
    return {name: p.grad.cpu().clone() for name, p in module.named_parameters() if p.grad is not None and p.grad.any()}


def clear(module, index):
    module.first.zero_grad()
    module.last.zero_grad(set_to_none=False)
    module.middle.bias.grad = None
    return read(module, index) if index == 2 else {}


def change(module, index):
    nn.utils.clip_grad_norm_(module.parameters(), 0.1)
    module.first.weight.grad.data.mul_(3)
    module.last.bias.grad = module.last.bias.grad + 1
    return module.last.bias.grad.tolist()


def assign(module, _):
    module.first.weight.grad = torch.ones_like(module.first.weight)
    return {}


def add_a_pass(module, index):
    module.loss(module.batch).backward()
    return read(module, index) if index == 0 else {}


def convert(module, index):
    if module.global_rank == 0:
        module.to(module.device)
    if index == 2:
        module.last.float().double()
    return {}


def halve(param):
    param.grad.mul_(0.5)


def hook_late(module, index):
    """The hook is linear, and shrinks all that has accumulated."""
    for param in [*module.first.parameters(), module.middle.weight] if index == 1 else ():
        param.register_post_accumulate_grad_hook(halve)
    return {}


class BeforeTheStep(Meddler):
    def on_before_optimizer_step(self, _):
        self.first.zero_grad()
        self.last.weight.grad.mul_(self.middle.weight.grad.norm())


def use_state(module, index):
    optimizer = module.optimizers(use_pl_optimizer=False)
    if index == 0:
        module.kept = optimizer.state
    if index == 1:
        module.kept[module.middle.weight]["exp_avg"][5].zero_()
        module.saved = copy.deepcopy(optimizer.state_dict())
    if index == 3:
        return pickle.loads(pickle.dumps(optimizer)).state_dict()["state"]
    if index == 4:
        optimizer.load_state_dict(module.saved)
    return {}


def reset_state(module, index):
    optimizer = module.optimizers(use_pl_optimizer=False)
    if index == 1:
        optimizer.state.clear()
    if index == 3:
        optimizer.state = defaultdict(dict)
    return {}


def meddle_in_each_way(train, ways):
    results = {}
    for way in ways:
        module = Meddler(way, adamw if "state" in way.__name__ else momentum)
        module = BeforeTheStep(read) if way is BeforeTheStep else module
        accumulate = 1 if "state" in way.__name__ else 2
        trainer = train(module, accumulate_grad_batches=accumulate, gradient_clip_val=5)
        state = trainer.optimizers[0].state_dict()["state"]
        results[way.__name__] = weights(module), module.seen, state, read(module, None) if way is read else {}
    return results


def test_user_code_sees_and_changes_what_it_would_on_one_device():
    ways = [read, clear, change, assign, add_a_pass, convert, hook_late, BeforeTheStep, use_state, reset_state]
    (expected,) = run_ranks(meddle_in_each_way, 1, partial(fit_alone, world=3), ways)

    def invariantly(module, accumulate_grad_batches, **options):
        trainer = make_trainer(INVARIANT, max_epochs=1, **options)
        trainer.fit(module, DataLoader(range(18), collate_fn=lambda indices: batch(indices[0])))
        return trainer

    def train():
        sharded = meddle_in_each_way(partial(fit, strategy=SHARDED | {"overlap_param_gather": True}), ways)
        return [*sharded.items(), *meddle_in_each_way(invariantly, ways[:4]).items()]

    for results in run_ranks(train, 3, backend="strict"):
        for name, result in results:
            assert_close(result, expected[name], case=name)


def read_on_one_rank(module, _):
    return module.global_rank == 0 and module.first.weight.grad.norm()


def clear_on_one_rank(module, _):
    return module.global_rank == 0 and module.first.zero_grad()


def read_in_backward(module, _):
    module.first.weight.register_hook(lambda _: module.last.weight.grad.norm())


def keep_a_gradient(module, index):
    if index == 1:
        module.kept = module.first.weight.grad
    return index == 2 and module.kept.norm()


def state_on_one_rank(module, index):
    return index == 1 and module.global_rank == 0 and module.optimizers().state_dict()


REFUSALS = {
    read_on_one_rank: r"sharded .grad at test_sharded_access.py:\d+ .*reads_gradients = True",
    clear_on_one_rank: "cleared or replaced a .grad.*shard_gradients=False",
    read_in_backward: r"test_sharded_access.py:\d+ uses a sharded .grad during backward.*reads_gradients = True",
    keep_a_gradient: r"test_sharded_access.py:\d+ uses a .grad that was taken off its parameter",
    state_on_one_rank: r"sharded optimizer state at test_sharded_access.py:\d+ \(do that on every rank",
}


@pytest.mark.parametrize("way", REFUSALS)
def test_what_cannot_be_given_is_refused_with_the_line_and_the_way_out(way):
    def train():
        module = Meddler(way)
        module.reads_gradients = True
        if way in (read_on_one_rank, keep_a_gradient):
            fit(module, SHARDED, batches=4, accumulate_grad_batches=2)
        with pytest.raises(CollError, match=REFUSALS[way]):
            # With one bucket, no rank waits for a transfer before it votes.
            batches = 2 if way is state_on_one_rank else 4
            fit(Meddler(way), SHARDED | {"bucket_mb": 25}, batches=batches, accumulate_grad_batches=2)

    run_ranks(train, 2)


def test_a_read_on_one_rank_is_refused_while_the_others_wait_for_a_transfer():
    def be_slow_then_absent(module, index):
        if index == 0:
            time.sleep(0.7 * module.global_rank)
            return read(module, index)
        return index == 2 and read_on_one_rank(module, index)

    def train():
        with pytest.raises(CollError, match="gone on without joining a read of " + REFUSALS[read_on_one_rank]):
            fit(module := Meddler(be_slow_then_absent), SHARDED, accumulate_grad_batches=2)
        return len(module.seen)

    reader, other = launch(train, 2)
    assert reader.value == 2, reader.output
    assert "Deadlock" not in reader.output + other.output


def test_after_fit_one_rank_alone_is_refused_the_state():
    def train():
        all_ranks.PATIENCE_S = 0.05
        trainer = fit(Net(), SHARDED, batches=1)
        if ranks.get_global_rank() == 0:
            with pytest.raises(CollError, match=r"test_sharded_access.py:\d+ uses the optimizer's state.*every rank"):
                trainer.optimizers[0].state_dict()
        trainer.save_checkpoint("whole.ckpt")

    run_ranks(train, 2)


def use_gradients_after_fit(train, is_alone):
    module = Net(momentum)
    train(module, batches=2)
    sent = Communicator.total_bytes_sent
    if is_alone():
        module.to(memory_format=torch.contiguous_format).cpu()
    module.first.float().double()
    module.last.zero_grad(set_to_none=False)
    module.loss(batch(0)).backward()
    if is_alone():
        assert module.last.weight.grad.any()
    assert Communicator.total_bytes_sent == sent
    module.middle.bias.grad.mul_(2)
    return read(module, None)


def test_the_last_gradients_are_gathered_only_when_they_are_used():
    def train():
        result = use_gradients_after_fit(partial(fit, strategy=SHARDED), lambda: ranks.get_global_rank() == 0)
        module = Net()
        fit(module, SHARDED, batches=1)
        all_ranks.PATIENCE_S = 0.05
        if ranks.get_global_rank() == 0:
            with pytest.raises(CollError, match=r"test_sharded_access.py:\d+ uses a .grad from fit.*every rank"):
                module.first.weight.grad.norm()
        module.make_optimizer = lambda _: momentum(module.last.parameters())  # nothing will clear the others
        fit(module, SHARDED, batches=2)
        return result

    (expected,) = run_ranks(use_gradients_after_fit, 1, partial(fit_alone, world=2), lambda: True)
    for result in run_ranks(train, 2, backend="strict"):
        assert_close(result, expected, 1e-7)


def test_an_ordinary_run_gathers_nothing():
    def copy_module(module, index):
        if module.global_rank == 0:
            pickle.dumps(copy.deepcopy(module.first))
            repr(module.optimizers())
        if index == 1:  # the compiler meets parameters that hold placeholders
            module.middle.compile(backend="eager")
        return module.first.weight.grad.shape

    def train():
        extra = [LearningRateMonitor(log_momentum=True), optional_averaging(), ModelCheckpoint("saved")]
        options = {"logger": CSVLogger("logs"), "enable_progress_bar": True, "enable_model_summary": True}
        trainer = fit(Meddler(copy_module, adamw), SHARDED, 4, callbacks=default_callbacks() + extra, **options)
        return is_sharded(trainer.optimizers[0])

    for outcome in launch(train, 2):
        assert outcome.value, outcome.output
        assert "gathered" not in outcome.output and "Whole gradients" not in outcome.output
