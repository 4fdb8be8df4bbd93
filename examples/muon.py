"""Muon for hidden matrices and AdamW for the rest, as the one optimizer that automatic optimization takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class MuonAdamW(Optimizer):
    """Groups with ``muon=True`` take Muon's step (Jordan et al., 2024), scaled to the usual size of AdamW's.

    Each tensor's update needs that tensor alone, so the class may be named in ``whole_tensor_optimizers``.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"muon": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    update = (_muon if group["muon"] else _adam)(param.grad, self.state[param], group)
                    param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
        return loss


def _adam(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=torch.tensor(0), exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
    (first, second), step = group["betas"], int(state["step"].add_(1))
    mean = state["exp_avg"].lerp_(gradient, 1 - first) / (1 - first**step)
    square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second) / (1 - second**step)
    return mean.div_(square.sqrt_().add_(group["eps"]))


def _muon(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
    direction = _orthogonalized(gradient.lerp(momentum, group["momentum"]))
    return direction.to(gradient.dtype).mul_(0.2 * max(gradient.shape) ** 0.5)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring all singular values near 1. bf16 is enough for that, but slow on most CPUs."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    x = (matrix / matrix.norm().clamp(min=1e-7)).to(torch.float32 if matrix.is_cpu else torch.bfloat16)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x
