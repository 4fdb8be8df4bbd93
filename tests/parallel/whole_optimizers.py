"""Optimizers that need whole tensors, with the habits of those that people write."""

from functools import partial

import torch
from torch import optim


def orthogonal(matrix):
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        matrix = 1.5 * matrix - 0.5 * matrix @ matrix.mT @ matrix
    return matrix


def update(param, state, lr, use_muon):
    if "mean" not in state:
        state |= {"mean": torch.zeros_like(param)} | ({} if use_muon else {"square": torch.zeros_like(param), "n": 0})
    state["mean"].lerp_(param.grad, 0.1)
    if use_muon:
        return lr * orthogonal(param.grad.lerp_(state["mean"], 0.9))
    state["n"] += 1
    square = state["square"].lerp_(param.grad.square(), 0.01) / (1 - 0.99 ** state["n"])
    return lr * state["mean"] / (square.sqrt() + 1e-4)


class Flagged(optim.Optimizer):
    """Muon or Adam by a flag on each group. It makes up a zero gradient for a parameter that has none."""

    def __init__(self, params):
        params = [param for param in params if param.requires_grad]
        groups = [{"params": [p for p in params if (p.dim() == 2) == flag], "use_muon": flag} for flag in (True, False)]
        super().__init__(groups, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                param.mul_(0.999).sub_(update(param, self.state[param], group["lr"], group["use_muon"]))
        return loss


class Marked(optim.Optimizer):
    """Has the flag in each parameter's state from the start, a state key of its own, and rebinds ``data``."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})
        for param in self.param_groups[0]["params"]:
            self.state[param]["use_muon"] = param.dim() == 2

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            for param, use_muon in [(param, self.state[param]["use_muon"]) for param in group["params"]]:
                if param.grad is not None:
                    param.data = param - update(param, self.state[param], group["lr"] / self.state["steps"], use_muon)
        return loss


class Preconditioned(optim.Optimizer):
    """Keeps a list of square matrices for each tensor, as Shampoo does, and steers by ``param_names``."""

    def __init__(self, params):
        super().__init__([(f"{number % 3}.{number}", param) for number, param in enumerate(params)], {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for name, param in zip(group["param_names"], group["params"], strict=True):
                if param.grad is not None:
                    rows, state = param.grad.reshape(len(param), -1), self.state[param]
                    left, right = state.setdefault("sides", [rows.new_zeros(n, n) for n in rows.shape])
                    left += rows @ rows.mH
                    right += rows.mH @ rows
                    direction = (left @ rows @ right).view(param.shape)
                    param -= group["lr"] * (1 + int(name[0])) * direction / (direction.norm() + 1e-9)
        return loss


def two_optimizers(params):
    params = list(params)
    return optim.Muon([p for p in params if p.dim() == 2], lr=0.02), optim.AdamW([p for p in params if p.dim() != 2])


class Pair(optim.Optimizer):
    """Holds torch's two optimizers, and saves them side by side."""

    def __init__(self, params):
        self.parts = two_optimizers(params)
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure=None):
        loss = self.parts[0].step(closure)
        self.parts[1].step()
        return loss

    def state_dict(self):
        return {"state": {"parts": [part.state_dict() for part in self.parts]}, "param_groups": []}

    def load_state_dict(self, saved):
        for part, each in zip(self.parts, saved["state"]["parts"], strict=True):
            part.load_state_dict(state_dict=each)
        self.param_groups = [group for part in self.parts for group in part.param_groups]


class Lender(optim.Optimizer):
    """Lets torch's two optimizers work on its own state and groups."""

    def __init__(self, params):
        self.parts = two_optimizers(params)
        super().__init__([group for part in self.parts for group in part.param_groups], {})
        self.lend()

    def lend(self):
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.state, part.param_groups = self.state, [group]

    step = Pair.step

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.lend()


def muon(params):
    """Freezes what Muon cannot train."""
    params = [param.requires_grad_(param.requires_grad and param.dim() == 2) for param in params]
    return optim.Muon([param for param in params if param.dim() == 2], lr=0.02)


adafactor = partial(optim.Adafactor, lr=0.02, weight_decay=0.1)
KINDS = [muon, adafactor, Flagged, Marked, Preconditioned, Pair, Lender]
WHOLE = {"grad_sync": "reduce_scatter", "whole_tensor_optimizers": [kind.__name__ for kind in KINDS[2:]]}
