"""A Hydra app of your own that uses our config groups: ``python -m lightning_coll.examples.own_app``.

It needs nothing from us but the ``hydra.searchpath`` line in ``own_app.yaml``.
"""

import hydra
import lightning.pytorch as pl
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(pl.LightningModule):
    """Keeps the whole config. Its checkpoints still load with ``weights_only=True``."""

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = cfg.model.lr
        self.net = nn.Sequential(nn.Linear(8, cfg.model.width), nn.ReLU(), nn.Linear(cfg.model.width, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


@hydra.main(config_path=".", config_name="own_app", version_base="1.3")
def main(cfg: DictConfig) -> float:
    pl.seed_everything(0)
    inputs = torch.randn(1024, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32, shuffle=True)
    callbacks = [instantiate(callback) for callback in cfg.callbacks.values()]
    trainer = instantiate(cfg.trainer, strategy=instantiate(cfg.strategy), callbacks=callbacks)
    trainer.fit(Regression(cfg), loader)
    loss = float(trainer.callback_metrics["loss"])
    trainer.print(f"Final loss: {loss:.4f}. Outputs: {HydraConfig.get().runtime.output_dir}")
    return loss


if __name__ == "__main__":
    main()
