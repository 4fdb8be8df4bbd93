"""The events: each exists in Lightning, and listeners nest in the declared order."""

import pickle
from functools import cached_property

import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.patches import Patches
from tests.harness import make_trainer

EVENTS = [name for name, value in vars(LoopEvents).items() if isinstance(value, cached_property)]


def stock_events(**options):
    return LoopEvents(make_trainer("auto", **{"max_epochs": 1, "limit_train_batches": 2, **options}), Patches())


def test_stock_lightning_emits_every_event():
    class Logging(BoringModel):
        def training_step(self, batch):
            self.log("loss", loss := self.step(batch))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": scheduler, "monitor": "loss"}]

    seen = set()
    for algorithm in ("norm", "value"):
        callbacks = [ModelCheckpoint(algorithm, save_last="link"), EarlyStopping("loss")]
        limits = {"limit_val_batches": 1, "limit_predict_batches": 1, "max_epochs": 1 + (algorithm == "value")}
        events = stock_events(callbacks=callbacks, gradient_clip_val=1, gradient_clip_algorithm=algorithm, **limits)
        for name in EVENTS:
            getattr(events, name).before(Order.DATA, lambda name=name: seen.add(name))
        events.trainer.fit(Logging(), ckpt_path="norm/last.ckpt" if algorithm == "value" else None)
        events.trainer.predict(Logging())
    assert set(EVENTS) - seen == {"share_sigterm"}  # that takes several ranks


def test_listeners_nest_in_the_declared_order_whoever_came_first():
    events, calls = stock_events(limit_val_batches=0), []
    for order in (Order.RESUME, Order.PREEMPTION, Order.DATA):
        enter, leave = (lambda word=word, order=order: calls.append(f"{word} {order.name}") for word in ("in", "out"))
        events.epoch_end_hooks.before(order, enter)
        events.epoch_end_hooks.after(order, leave)
        events.around_module_hooks(order, ".on_train_end", enter, leave)
    events.trainer.fit(BoringModel())
    assert calls == 2 * ["in PREEMPTION", "in RESUME", "in DATA", "out DATA", "out RESUME", "out PREEMPTION"]


def test_neither_a_copy_of_the_trainer_nor_its_next_run_has_listeners():
    events, calls = stock_events(limit_val_batches=0), []
    for _ in range(2):
        events.batch.before(Order.DATA, lambda: calls.append("batch"))
    events.around_module_hooks(Order.DATA, ".on_train_end", lambda: calls.append("end"))
    pickle.loads(pickle.dumps(events.trainer)).fit(BoringModel())
    events.patches.undo()
    events.trainer.fit(BoringModel())
    assert calls == []
