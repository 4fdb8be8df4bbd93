"""All-reduce through PowerSGD, whose error feedback belongs in the checkpoint."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_coll.engines.gradients.power_sgd import Memory, PowerSGD
from lightning_coll.engines.gradients.sums import Sum
from lightning_coll.errors import ConfigError
from lightning_coll.strategy.modes.all_reduce import AllReduce
from lightning_coll.strategy.parts.part import STATE_KEY

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy


class LowRankAllReduce(AllReduce):
    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._memories: dict[Tensor, Memory] = {}
        self._after_fit: dict[str, Memory] = {}

    @override
    def make_sum(self) -> Sum:
        if self.scaler is not None:
            raise ConfigError(
                "compression='powersgd' carries errors from step to step, so a GradScaler must not rescale them. "
                "Use precision='bf16-mixed', or compression='fp16'."
            )
        summation = PowerSGD(self.wire, self.options.powersgd_rank)
        self._memories, self._after_fit = summation.memories, {}
        return summation

    @override
    def teardown(self) -> None:
        self._after_fit, self._memories = self._on_host(), {}
        super().teardown()

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if "optimizer_states" not in checkpoint or self.strategy.failing:
            return
        memories = self._on_host()
        errors = self.control.gather_to_first("PowerSGD's errors", {n: m.error for n, m in memories.items()})
        checkpoint[STATE_KEY]["powersgd"] = {"errors": errors, "right": {n: m.right for n, m in memories.items()}}

    @override
    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizers(checkpoint)
        self._memories.clear()
        saved, wire = checkpoint.get(STATE_KEY, {}).get("powersgd"), self.wire
        for param, name in self.sync.names.items() if saved else ():
            right = saved["right"].get(name)
            if right is not None and right.shape[1] == self.options.powersgd_rank:
                errors = [errors[name] for errors in saved["errors"]]
                # The method is linear: only the sum of the ranks' errors matters, apart from rounding.
                error = errors[wire.rank] if len(errors) == wire.size else torch.stack(errors).sum(0) / wire.size
                self._memories[param] = Memory(error.to(param.device, copy=True), right.to(param.device, copy=True))

    def _on_host(self) -> dict[str, Memory]:
        if self._sync is None:
            return self._after_fit
        names = self.sync.names
        return {names[p]: Memory(m.error.to("cpu", copy=True), m.right.cpu()) for p, m in self._memories.items()}
