"""Fine-tunes a Hugging Face language model with a sharded optimizer: ``lightning-coll recipe=finetune``."""

from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_coll import ConfigError
from lightning_coll.examples.extras import require
from lightning_coll.examples.text import Windows, manual
from lightning_coll.examples.text_files import as_utf8, cached, pieces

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
        if tokens.shape[1] - 1 > (most := getattr(self.model.config, "max_position_embeddings", tokens.shape[1])):
            raise ConfigError(f"data.context={tokens.shape[1] - 1} is too long: this model takes {most} tokens.")
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class TokenData(pl.LightningDataModule):
    """The text at ``path``, or Python's own manual. A file is tokenized once, into the cache folder."""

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
        file = None if path is None else as_utf8(Path(path).expanduser(), encoding)
        coder = pretrained("AutoTokenizer", tokenizer)

        def encode(text: str) -> bytes:
            return np.array(coder.encode(text, add_special_tokens=False, verbose=False), "int32").tobytes()

        vocabulary = sorted(coder.get_vocab().items())
        source = cached(file, (tokenizer, vocabulary), map(encode, pieces(file))) if file else encode(manual())
        self.train_set, self.val_set = Windows(source, context, "int32").split(val_windows, path)

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val_set, self.batch_size)
