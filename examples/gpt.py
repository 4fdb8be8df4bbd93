"""A small GPT over bytes: ``lightning-coll recipe=gpt``. Its data is in ``text.py``."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_coll import ConfigError


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(pl.LightningModule):
    """Predicts each next byte. A batch is ``(batch, context + 1)`` bytes. An empty ``prompt`` prints no sample."""

    def __init__(
        self,
        context: int = 64,
        width: int = 96,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.05,
        lr: float = 6e-3,
        warmup_steps: int = 50,
        prompt: str = "The ",
    ) -> None:
        super().__init__()
        if min(context, width, layers, heads, warmup_steps) < 1 or width % heads:
            raise ValueError(f"Sizes must be at least 1, and heads={heads} must divide width={width}.")
        self.save_hyperparameters()
        self.context, self.lr, self.warmup_steps, self.prompt = context, lr, warmup_steps, prompt
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.05)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.shape[1] > self.context:
            raise ConfigError(f"Windows of {tokens.shape[1]} bytes do not fit model.context={self.context}. Raise it.")
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))

    def loss(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True, batch_size=len(batch))

    def make_optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.lr, betas=(0.9, 0.95))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.make_optimizer()

        def factor(step: int) -> float:
            # It does not depend on the run's length, so a finished run can be extended.
            progress = (step + 1) / self.warmup_steps
            return min(progress, progress**-0.5)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @torch.no_grad()
    def sample(self, prompt: str, length: int = 200, temperature: float = 0.7) -> str:
        """Continue ``prompt`` by ``length`` bytes."""
        was_training, generator = self.training, torch.Generator().manual_seed(0)
        self.eval()
        text = list(prompt.encode())
        for _ in range(length):
            logits = self(torch.tensor([text[-self.context :]], device=self.device))[0, -1].float().cpu()
            text.append(int(torch.multinomial((logits.nan_to_num() / temperature).softmax(0), 1, generator=generator)))
        self.train(was_training)
        return bytes(text).decode(errors="replace")

    def on_fit_end(self) -> None:
        if self.prompt and self.trainer.is_global_zero:
            text = "".join(c if c.isprintable() or c == "\n" else "?" for c in self.sample(self.prompt))
            print(f"\nSample:\n{text}\n")
