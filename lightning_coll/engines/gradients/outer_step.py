"""The outer optimizer of local SGD, as in DiLoCo (Douillard et al., 2023)."""

from collections.abc import Mapping

import torch
from torch import Tensor


class OuterStep:
    """Treats the way from the last agreed weights to the new average as a gradient, for SGD with Nesterov momentum."""

    def __init__(self, lr: float, momentum: float) -> None:
        self._lr, self._momentum = lr, momentum
        self._anchors: dict[str, Tensor] = {}
        self._velocities: dict[str, Tensor] = {}

    def anchor(self, name: str, param: Tensor) -> None:
        """Take on a parameter that is still equal on all ranks."""
        if self._lr != 1 or self._momentum != 0:  # else the average is the next weights already
            self._anchors[name], self._velocities[name] = param.detach().clone(), torch.zeros_like(param)

    @torch.no_grad()
    def step(self, params: Mapping[str, Tensor]) -> None:
        """``params`` hold the ranks' average; move them to the next agreed weights."""
        for name, anchor in self._anchors.items():
            gradient = anchor - params[name]
            velocity = self._velocities[name].mul_(self._momentum).add_(gradient)
            params[name].copy_(anchor.sub_(gradient.add_(velocity, alpha=self._momentum), alpha=self._lr))

    def state(self) -> dict[str, list[Tensor]]:
        return {name: [anchor, self._velocities[name]] for name, anchor in self._anchors.items()}

    def load(self, state: Mapping[str, list[Tensor]], params: Mapping[str, Tensor]) -> None:
        for name, param in params.items():
            self.anchor(name, param)
            if name in state and name in self._anchors:
                self._anchors[name].copy_(state[name][0])
                self._velocities[name].copy_(state[name][1])
