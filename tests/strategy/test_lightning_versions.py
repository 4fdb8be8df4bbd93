"""What differs between Lightning's releases comes out alike on all."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_coll.strategy import lightning_versions as versions
from tests.harness import make_trainer


class WithArgument(SystemExit):
    pass


class WithoutArgument(SystemExit):
    def __init__(self):
        super().__init__(143)


@pytest.mark.parametrize("kind", [WithArgument, WithoutArgument, versions.SIGTERMException])
def test_a_terminated_run_exits_with_143(kind, monkeypatch):
    monkeypatch.setattr(versions, "SIGTERMException", kind)
    exception = versions.sigterm_exception()
    assert (type(exception), exception.code) == (kind, 143)


@pytest.mark.parametrize("has_reasons", [True, False])
@pytest.mark.parametrize(
    ("value", "rule", "epochs"),
    [
        (1.0, {}, 3),
        (1.0, {"patience": 1}, 2),
        (1.0, {"stopping_threshold": 2}, 1),
        (1.0, {"divergence_threshold": 0.5}, 1),
        (1.0, {"stopping_threshold": 0.5, "divergence_threshold": 2}, 3),
        (torch.nan, {}, 1),
    ],
)
def test_early_stopping_shows_whether_it_has_stopped_the_run(value, rule, epochs, has_reasons, monkeypatch):
    class Logging(BoringModel):
        def on_train_epoch_end(self):
            self.log("score", value)

    if not has_reasons:
        monkeypatch.setattr(versions, "_REASONS", None)
    stopper = EarlyStopping("score", check_on_train_epoch_end=True, **rule)
    trainer = make_trainer("auto", callbacks=[stopper], max_epochs=3, limit_train_batches=1, limit_val_batches=0)
    trainer.fit(Logging())
    assert trainer.current_epoch == epochs
    assert versions.has_asked_to_stop(stopper, trainer.callback_metrics) == (epochs < 3)
