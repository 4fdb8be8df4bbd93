"""A BatchNorm classifier on scikit-learn's 8 x 8 digits: ``lightning-coll recipe=digits``."""

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_coll.examples.extras import require

Batch = tuple[Tensor, Tensor]


class Classifier(pl.LightningModule):
    def __init__(self, channels: int = 16, dropout: float = 0.1, lr: float = 0.05) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.net = nn.Sequential(
            nn.Conv2d(1, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(2 * channels),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(32 * channels, 10),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: Batch) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        images, labels = batch
        logits = self(images)
        scores = {"val_loss": F.cross_entropy(logits, labels), "val_acc": (logits.argmax(1) == labels).float().mean()}
        self.log_dict(scores, prog_bar=True, sync_dist=True, batch_size=len(labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9, weight_decay=1e-4)


class Digits(Dataset[Batch]):
    """Images in [0, 1] and their labels, with fresh noise at each read."""

    def __init__(self, noise: float = 0.0) -> None:
        digits = require("sklearn.datasets", "scikit-learn", extra="digits").load_digits()
        self.images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
        self.labels, self.noise = torch.tensor(digits.target), noise

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        image = self.images[index]
        return image + self.noise * torch.randn_like(image) if self.noise else image, self.labels[index]


class DigitsData(pl.LightningDataModule):
    """1,440 images to train on and 357 to validate."""

    def __init__(self, batch_size: int = 16, noise: float = 0.1, num_workers: int = 0) -> None:
        super().__init__()
        self.batch_size, self.num_workers = batch_size, num_workers
        self.train_set, self.val_set = Subset(Digits(noise), range(1440)), Subset(Digits(), range(1440, 1797))

    def train_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)
