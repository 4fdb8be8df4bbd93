"""A GAN that learns a ring of points, with two optimizers and no strategy flag: ``lightning-coll recipe=gan``."""

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

NOISE = 4


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )


class GAN(pl.LightningModule):
    def __init__(self, width: int = 64, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.lr = lr
        self.generator, self.critic = mlp(NOISE, width, 2), mlp(2, width, 1)

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device).to(self.dtype))

    def training_step(self, batch: list[Tensor]) -> None:
        (real,) = batch
        generator_optimizer, critic_optimizer = self.optimizers()  # type: ignore[attr-defined]

        with self.toggled_optimizer(critic_optimizer):
            critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(self(len(real)))).mean()
            critic_optimizer.zero_grad()
            self.manual_backward(critic_loss)
            critic_optimizer.step()

        with self.toggled_optimizer(generator_optimizer):
            generator_loss = F.softplus(-self.critic(self(len(real)))).mean()
            generator_optimizer.zero_grad()
            self.manual_backward(generator_loss)
            generator_optimizer.step()

        self.log_dict({"critic_loss": critic_loss, "generator_loss": generator_loss}, prog_bar=True)

    def validation_step(self, batch: list[Tensor]) -> None:
        # How far real and generated points lie from the nearest of the other kind.
        (real,) = batch
        distances = torch.cdist(real.float(), self(len(real)).float())
        distance = (distances.amin(0).mean() + distances.amin(1).mean()) / 2
        self.log("val_distance", distance, prog_bar=True, sync_dist=True, batch_size=len(real))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(net.parameters(), self.lr, (0.5, 0.99)) for net in (self.generator, self.critic)]


class RingData(pl.LightningDataModule):
    """Points near the unit circle."""

    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        self.batch_size = batch_size
        generator = torch.Generator().manual_seed(0)
        points = F.normalize(torch.randn(17408, 2, generator=generator))
        self.points = points + 0.02 * torch.randn(points.shape, generator=generator)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.points[1024:]), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.points[:1024]), 128)
