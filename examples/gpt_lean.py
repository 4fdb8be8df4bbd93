"""The GPT as large ones are trained: ``lightning-coll recipe=gpt_lean``. Its data is in ``documents.py``.

Nothing here knows of bf16, sharding or the moving average. ``conf/recipe/gpt_lean.yaml`` turns those on.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from lightning_coll import ConfigError
from lightning_coll.examples.documents import PADDING
from lightning_coll.examples.gpt import GPT
from lightning_coll.examples.muon import MuonAdamW


class PackedGPT(GPT):
    """A batch is ``(batch, 3, context)``: inputs, targets and positions. No document attends to another."""

    def loss(self, batch: Tensor) -> Tensor:
        inputs, targets, positions = batch.unbind(1)
        if inputs.shape[1] > self.context:
            raise ConfigError(f"Rows of {inputs.shape[1]} bytes do not fit model.context={self.context}. Raise it.")
        document = (positions == 0).cumsum(1)
        mask = (document[:, None, :, None] == document[:, None, None, :]).tril()
        x = self.tokens(inputs) + F.embedding(positions, self.positions)
        *blocks, norm = self.blocks
        for block in blocks:
            x = block(x, mask)
        return F.cross_entropy(self.head(norm(x)).flatten(0, 1).float(), targets.flatten(), ignore_index=PADDING)

    def training_step(self, batch: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        return {"loss": super().training_step(batch), "tokens": _count_tokens(batch)}

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True, batch_size=int(_count_tokens(batch)))

    def make_optimizer(self) -> Optimizer:
        groups = [
            {"params": [p for p in self.blocks.parameters() if p.ndim > 1], "weight_decay": 0.1, "muon": True},
            {"params": [self.tokens.weight, self.positions], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.ndim == 1]},
        ]
        return MuonAdamW(groups, self.lr)


def _count_tokens(batch: Tensor) -> Tensor:
    return torch.count_nonzero(batch[:, 1] != PADDING)
