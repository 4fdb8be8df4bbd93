"""Sharding by whole tensors under a Trainer and under Fabric."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_coll.engines.parallel.digest import tree_digest
from lightning_coll.engines.parallel.sharded_state import is_sharded
from tests.fabric import kit
from tests.harness import run_ranks
from tests.parallel.models import Net, adamw, assert_close, fit, plain_loop, weights
from tests.parallel.parity import assert_parity
from tests.parallel.test_optimizer_resume import scaled
from tests.parallel.test_sharded_checkpoints import Strided, run
from tests.parallel.whole_optimizers import WHOLE, Flagged, Pair, adafactor, two_optimizers
from tests.resume import test_rescue
from tests.resume.faults import Stateful


class Manual(Net):
    def __init__(self, reads_gradients):
        super().__init__(two_optimizers)
        self.automatic_optimization, self.reads_gradients = False, reads_gradients

    def training_step(self, batch, _):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()


def test_muon_and_adamw_work_as_two_optimizers_and_as_one():
    def scenario(fit):
        modules, found = [Manual(True), Manual(False), Net(Flagged), Net(Pair)], []
        for module in modules:
            trainer = fit(module, batches=3)
            assert all(map(is_sharded, trainer.optimizers)) == (trainer.world_size > 1)
            found.append([weights(module), [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]])
        return found

    assert_parity(scenario, 3, strategies=[WHOLE | {"overlap_param_gather": True}])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [adafactor, Pair])
def test_a_run_passes_through_modes_world_sizes_and_stock_ddp(kind):
    run(WHOLE | {"bucket_mb": 0.004}, 3, 1, kind, save="1.ckpt")
    run("stock", 2, 2, kind, "1.ckpt", "2.ckpt")
    run(WHOLE, 2, 3, kind, "2.ckpt", "3.ckpt")
    run(WHOLE, 3, 4, kind, "3.ckpt", "4.ckpt")
    result = run({}, 1, 5, kind, "4.ckpt")

    kept = kind((module := Strided(kind)).parameters())
    module.make_optimizer = lambda _: kept
    for epoch in range(1, 5):
        plain_loop(module, 1, batches=12, accumulate=6)
        saved = torch.load(f"{epoch}.ckpt", weights_only=True)["optimizer_states"][0]
        assert_close(saved["state"], kept.state_dict()["state"], case=epoch)
    plain_loop(module, 1, batches=12, accumulate=6)
    assert_close(result, weights(module))


class Thaw(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.frozen.requires_grad_(trainer.current_epoch > 0)


@pytest.mark.slow
def test_a_grad_scaler_and_a_late_parameter_resume_exactly():
    def digest(options, resume=None):
        callbacks = [
            Thaw(),
            *([] if resume else [ModelCheckpoint(".", "{epoch}", enable_version_counter=False, save_top_k=-1)]),
        ]
        trainer = fit(Net(adafactor).float(), options, 3, False, resume, max_epochs=3, callbacks=callbacks, **scaled())
        assert trainer.precision_plugin.scaler.get_scale() < 2**20  # it has skipped steps
        return trainer.strategy.state_digest()

    def digests():
        return [digest({}), digest(WHOLE), digest(WHOLE, "epoch=0.ckpt"), digest(WHOLE, "epoch=1.ckpt")]

    assert len(set(run_ranks(digests, 2)[0])) == 1  # a sum of two has only one order


def test_masters_go_to_the_owners_and_resume_exactly(backend):
    def digest(kind, options, resume=None, **more):
        options = options | {"master_weights": True, "bucket_mb": 0.01}
        trainer = fit(Net(kind).float(), options, 2, False, resume, precision="bf16-true", **{"max_epochs": 2} | more)
        assert is_sharded(trainer.optimizers[0]) == ("grad_sync" in options)
        trainer.save_checkpoint(path := f"{trainer.max_epochs}.ckpt")
        saved = torch.load(path, weights_only=True)
        return tree_digest([saved["state_dict"], saved["optimizer_states"], weights(trainer.lightning_module)])

    def check(kind, **more):
        digest(kind, WHOLE | {"overlap_param_gather": True}, max_epochs=1, **more)
        assert digest(kind, WHOLE, "1.ckpt", **more) == digest(kind, {}, **more)

    reader = pl.Callback()
    reader.reads_gradients = True
    run_ranks(lambda: [check(Pair), check(Flagged, callbacks=[reader])], 2, backend=backend)


class Rescued(Stateful):
    def configure_optimizers(self):
        return Pair(self.parameters())


@pytest.mark.slow
def test_owners_save_the_last_finished_step_after_a_fault():
    moments = [("on_before_backward", 3, 3), ("on_train_batch_end", 2, 2)]
    run_ranks(lambda: test_rescue.check(moments, model=Rescued, strategy=WHOLE), 2)


def test_fabric_trains_and_resumes_as_under_ddp():
    def train(options, make, steps, load=None, save=None):
        fabric, model = kit.make_fabric(options), kit.net(0)
        model, *optimizers = fabric.setup(model, *make(model.parameters()))
        state = {"model": model} | {f"optimizer {n}": optimizer for n, optimizer in enumerate(optimizers)}
        if load:
            fabric.load(load, state)
        for step in steps:
            fabric.backward(model(kit.batch(fabric, step)).square().mean())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
                assert is_sharded(optimizer.optimizer) == (options is not None)
        if save:
            fabric.save(save, state)
        return kit.weights(model)

    def check(make):
        take = partial(train, make=make)
        take(WHOLE, steps=[0, 1], save="ours.ckpt")
        take(None, steps=[2], load="ours.ckpt", save="stock.ckpt")
        assert torch.equal(take(WHOLE, steps=[3], load="stock.ckpt"), take(None, steps=range(4)))

    run_ranks(lambda: [check(make) for make in (two_optimizers, lambda p: [Flagged(p)], lambda p: [Pair(p)])], 2)


class Watching(Net):
    """Steps the bare optimizer, with hooks from before and during the run, and goes through its state."""

    def __init__(self, kind):
        super().__init__(lambda params: self.watched(kind(params), "post"))
        self.automatic_optimization, self.seen = False, []

    def watched(self, optimizer, when):
        def note(*_):
            self.seen.append([param.detach().clone() for param in optimizer.param_groups[0]["params"]])

        getattr(optimizer, f"register_step_{when}_hook")(note)
        return optimizer

    def training_step(self, batch, index):
        optimizer = self.optimizers(use_pl_optimizer=False)
        if index:
            self.watched(optimizer, "pre")
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()
        self.seen.append([[value.clone() for value in entry.values()] for entry in optimizer.state.values()])


def test_hooks_of_a_bare_step_and_loops_over_the_state_see_what_one_process_would():
    def scenario(fit):
        modules = [Watching(adafactor), Watching(adamw)]
        for module in modules:
            fit(module, batches=2)
        return [module.seen for module in modules]

    assert_parity(scenario, strategies=[WHOLE])
