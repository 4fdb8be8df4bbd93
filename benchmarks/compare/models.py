"""The synthetic models. Each maps a batch to its loss, and has no dropout, so that losses can be compared."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Transformer:
    """A causal language model on random tokens."""

    layers: int = 6
    width: int = 512
    vocabulary: int = 4096
    length: int = 128
    batch_size: int = 1

    def build(self) -> nn.Module:
        return _Transformer(self)

    def batches(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randint(self.vocabulary, (count, self.batch_size, self.length + 1), generator=generator)

    @property
    def batch(self) -> str:
        return f"batches of {self.batch_size * self.length:,} tokens"

    def __str__(self) -> str:
        return f"a transformer of {_size(self)}"


@dataclass(frozen=True)
class Stack:
    """Residual linear layers, of two tensors each, on random vectors."""

    layers: int
    width: int
    batch_size: int = 16

    def build(self) -> nn.Module:
        return _Stack(self)

    def batches(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randn(count, 2, self.batch_size, self.width, generator=generator)

    @property
    def batch(self) -> str:
        return f"batches of {self.batch_size} samples"

    def __str__(self) -> str:
        return f"an MLP of {_size(self)}"


def _size(shape: Transformer | Stack) -> str:
    with torch.device("meta"):
        sizes = [parameter.numel() for parameter in shape.build().parameters()]
    total = f"{sum(sizes) / 1e6:.1f}M" if sum(sizes) >= 1e6 else f"{sum(sizes):,}"
    return f"{total} parameters in {len(sizes):,} tensors"


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 64)
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Transformer(nn.Module):
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Parameter(torch.zeros(shape.length, shape.width))
        self.blocks = nn.Sequential(*(_Block(shape.width) for _ in range(shape.layers)))
        self.head = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False))
        self.sharding_units = list(self.blocks)

    def forward(self, batch: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(batch[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


class _Stack(nn.Module):
    def __init__(self, shape: Stack) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(shape.width, shape.width) for _ in range(shape.layers))
        self.sharding_units: list[nn.Module] = []  # FSDP2 would pay two collectives for each small layer

    def forward(self, batch: Tensor) -> Tensor:
        x, target = batch
        for block in self.blocks:
            x = torch.add(x, block(x).tanh(), alpha=len(self.blocks) ** -0.5)
        return F.mse_loss(x, target)
