"""A user's own Hydra app. It notes what each rank sees."""

import json
import os
from pathlib import Path

import hydra
import lightning.pytorch as pl
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from mine import Data, Model


class Witness(pl.Callback):
    def __init__(self, cfg):
        self.cfg = cfg

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == self.cfg.failing_rank:
            raise ArithmeticError("planned failure")

    def on_train_start(self, trainer, module):
        Path(HydraConfig.get().runtime.output_dir, f"now{trainer.global_rank}").write_text(json.dumps(self.cfg.stamp))


@hydra.main(config_path=os.path.dirname(os.path.abspath(__file__)), config_name="own", version_base="1.3")
def main(cfg):
    callbacks = [Witness(cfg), *map(instantiate, cfg.callbacks.values())]
    trainer = instantiate(cfg.trainer, strategy=instantiate(cfg.strategy), callbacks=callbacks)
    trainer.fit(Model(0.1, None, None), Data())


if __name__ == "__main__":
    main()
