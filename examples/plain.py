"""An ordinary Lightning script, without Hydra: ``python -m lightning_coll.examples.plain``."""

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_coll import CollStrategy


class Regression(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> None:
    pl.seed_everything(0)
    inputs = torch.randn(1024, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32, shuffle=True)
    trainer = pl.Trainer(
        strategy=CollStrategy(grad_sync="reduce_scatter"),  # the one change: it was strategy="ddp"
        devices="auto" if torch.cuda.is_available() else 2,
        max_epochs=3,
    )
    trainer.fit(Regression(), loader)
    trainer.print(f"Final loss: {trainer.callback_metrics['loss']:.4f}")


if __name__ == "__main__":
    main()
