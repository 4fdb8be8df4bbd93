"""Fine-tunes a Hugging Face language model with a sharded optimizer: ``lightning-coll recipe=finetune``."""

from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_coll import ConfigError
from lightning_coll.examples.extras import require
from lightning_coll.examples.text import BLOCK, as_utf8, manual

NAME = "distilbert/distilgpt2"


def pretrained(kind: str, name: str, **options: Any) -> Any:
    return getattr(require("transformers", "transformers", extra="hf"), kind).from_pretrained(name, **options)


class CausalLM(pl.LightningModule):
    """``name`` is a model on the hub, or a folder."""

    def __init__(self, name: str = NAME, lr: float = 5e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.model = pretrained("AutoModelForCausalLM", name, dtype=torch.float32).train()

    def loss(self, tokens: Tensor) -> Tensor:
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.loss(batch[0])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.loss(batch[0]), prog_bar=True, sync_dist=True, batch_size=len(batch[0]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr, fused=self.trainer.precision == "32-true")


class TokenData(pl.LightningDataModule):
    """The text at ``path``, or Python's own manual, as windows of tokens held in memory."""

    def __init__(
        self,
        path: str | Path | None = None,
        encoding: str | None = None,
        tokenizer: str = NAME,
        context: int = 64,
        batch_size: int = 2,
        val_windows: int = 16,
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        text = manual() if path is None else as_utf8(Path(path).expanduser(), encoding).read_text("utf-8")
        encode = pretrained("AutoTokenizer", tokenizer).encode
        pieces = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
        tokens = torch.cat([torch.tensor(encode(piece, verbose=False)) for piece in pieces])
        if len(tokens) < 2 * context + 1:
            raise ConfigError(
                f"{path or 'The text'} is too short: it has {len(tokens)} tokens, and context={context} needs "
                f"{2 * context + 1} to train and validate. Use a longer text or a smaller context."
            )
        windows = tokens.unfold(0, context + 1, context)
        held_out = min(max(len(windows) // 20, 1), val_windows)
        self.train_set, self.val_set = TensorDataset(windows[:-held_out]), TensorDataset(windows[-held_out:])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.batch_size)
