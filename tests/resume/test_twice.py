"""Hooks that a resumed run calls for a second time, or out of turn, do no harm that ``ddp`` would not."""

from pathlib import Path

import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from torch.nn.utils import prune

from lightning_coll.strategy.resume import user_state
from tests.data.kit import Model, SaveAt, assert_same, check_resumes, fit, logged, outcome, shuffled, with_text, world
from tests.harness import run_ranks

BATCH_AND_EPOCH = ("on_train_batch_end", "on_train_epoch_end")


class Short(Model):
    def __init__(self):
        super().__init__(lambda: shuffled(4 * world()), schedule=False)
        self.starts = []


def resumed_after(make, epochs, more=1):
    """The resumed module. It has ended as the one that went on from ModelCheckpoint's file of that epoch."""
    folder, model = make.__name__, make()
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    expected = outcome(fit(make(), callbacks=[saver], max_epochs=epochs + more))
    assert_same(outcome(fit(model, f"{folder}/epoch={epochs - 1}.ckpt", max_epochs=epochs + more)), expected, folder)
    return model


class Paired(Short):
    """What its start hook sets up, its end hook takes down."""

    def __init__(self):
        super().__init__()
        self.handles, self.heat = [], 1.0

    def on_train_epoch_start(self):
        self.starts.append(self.current_epoch)
        self.heat *= 0.9
        self.file = open(f"epoch{self.current_epoch}.txt", "w")  # noqa: SIM115
        self.handles.append(self.net[2].register_forward_hook(lambda _, __, output: output * self.heat))
        if self.current_epoch == 0:
            self.net[2].p = 0.1

    def on_train_epoch_end(self):
        self.file.write("done")
        self.file.close()
        self.handles.pop().remove()


class Phased(Short):
    """It knows how to resume under ``ddp``."""

    def on_train_start(self):
        self.phase = "main" if self.current_epoch else "new"

    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.phase, self.has_begun = "warm-up", True
            torch.save(self.global_step + len(self.starts), "initial.pt")

    def on_train_epoch_end(self):
        self.phase = "main"

    def on_load_checkpoint(self, _):
        self.starts = [None]

    def loss(self, batch):
        return super().loss(batch) * len(self.phase)


def test_what_has_ended_since_a_start_hook_stays_ended():
    def run():
        assert resumed_after(Paired, 3).starts == [0, 3]
        assert Path("epoch2.txt").read_text() == "done"
        resumed_after(Phased, 2)
        assert torch.load("initial.pt") == 0

    run_ranks(run, 1)


def test_a_long_way_back_is_cut_short(monkeypatch):
    class Shuffling(Short):
        def __init__(self):
            super().__init__()
            self.order = list(range(200))

        def on_train_epoch_start(self):
            self.starts.append(self.current_epoch)
            self.order.append(self.order.pop(0))

    def run():
        with logged() as lines:
            assert resumed_after(Shuffling, 4).starts == [3, 4]
        assert len(with_text(lines, "module/order")) == 1

    monkeypatch.setattr(user_state, "_PATIENCE", -1)
    run_ranks(run, 1)


class Tuned(Short):
    """Its start hook prunes and runs a collective, and a callback adds a parameter group."""

    def __init__(self):
        super().__init__()
        prune.identity(self.net[3], "weight")

    @property
    def backbone(self):
        return self.net[0]

    def configure_optimizers(self):
        return torch.optim.Adam([param for param in self.parameters() if param.requires_grad], lr=0.05)

    def on_train_epoch_start(self):
        self.net[3].weight = self.net[3].weight_orig * self.net[3].weight_mask
        prune.l1_unstructured(self.net[3], "weight", 1)
        self.log("ranks", self.all_gather(torch.ones(())).sum(), sync_dist=True)


def test_start_hooks_that_prune_gather_and_add_parameter_groups():
    def run():
        options = {"callbacks": lambda: [BackboneFinetuning(1)], "pick": slice(2, 8, 2), "max_epochs": 3}
        with logged() as lines:
            check_resumes("run", Tuned, BATCH_AND_EPOCH, strategy={"grad_sync": "reduce_scatter"}, **options)
        assert not with_text(lines, "raised")

    run_ranks(run, 2)


class Reporting(Short):
    def on_train_batch_end(self, outputs, *_):
        self.starts.append(outputs["loss"])

    def on_train_epoch_end(self):
        self.mean = torch.stack(self.starts).mean()

    def on_train_end(self):
        Path("report.txt").write_text(str(len(self.starts)))
        self.best = min(self.starts)


def test_end_hooks_that_need_what_the_earlier_process_had():
    def run():
        saver, by_step = SaveAt("run"), ModelCheckpoint("step", "last", every_n_train_steps=2)
        whole = fit(model := Reporting(), callbacks=[saver, by_step, ModelCheckpoint("epoch", "last")])
        with logged() as lines:
            fit(Reporting(), "epoch/last.ckpt")
            assert Path("report.txt").read_text() == "4"
            fit(resumed := Reporting(), list(saver.saved)[1])
            assert resumed.starts == model.starts[1:]
            assert not with_text(lines, "raised")
            assert_same(outcome(fit(Reporting(), "step/last.ckpt")), outcome(whole), "finished")
        assert len(with_text(lines, "raised")) == 2

    run_ranks(run, 1)
