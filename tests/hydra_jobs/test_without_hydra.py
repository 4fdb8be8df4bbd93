"""The strategy and the callbacks need only torch, Lightning and NumPy."""

import importlib
import sys

import torch
from lightning.pytorch.demos.boring_classes import BoringModel

from tests.harness import make_trainer, run_ranks

ABSENT = ("hydra", "omegaconf")


class Model(BoringModel):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()


def uninstall():
    """Make this process one that never had the packages, and has not imported ours yet."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in (*ABSENT, "lightning_coll"):
            del sys.modules[name]
        elif name.startswith("lightning."):
            for flag in vars(module).keys() & {"_OMEGACONF_AVAILABLE", "_HYDRA_AVAILABLE"}:
                setattr(module, flag, False)
    sys.modules.update(dict.fromkeys(ABSENT))


def test_training_saving_and_resuming_need_no_hydra():
    def train():
        uninstall()
        package, callbacks = map(importlib.import_module, ("lightning_coll", "lightning_coll.callbacks"))
        for steps in (2, 4):
            strategy = package.CollStrategy(pin_cpus=False)
            trainer = make_trainer(strategy, max_steps=steps, callbacks=callbacks.default_callbacks())
            trainer.fit(Model(), ckpt_path="saved.ckpt" if steps == 4 else None)
            trainer.save_checkpoint("saved.ckpt")

    run_ranks(train, 2)
    saved = torch.load("saved.ckpt", weights_only=True)
    assert (saved["global_step"], saved["hyper_parameters"]) == (4, {"width": 3})
