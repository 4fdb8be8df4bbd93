"""Who competes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import yaml


@dataclass(frozen=True)
class Contender:
    kind: str
    """How `training` sets it up: "coll", "ddp", "zero", "fsdp2", "deepspeed", "apart" or "alone"."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of its strategy."""
    hook: str | None = None
    """The 16-bit communication hook of torch's that ddp uses: "bf16" or "fp16"."""
    in_bf16: bool = False
    """Whether the module itself is cast."""

    @property
    def exact(self) -> bool:
        """Whether it must reach the same loss as ddp."""
        lossy = self.hook or self.options.get("compression") or self.options.get("grad_sync") == "local_sgd"
        return not (lossy or self.in_bf16) and self.kind not in ("apart", "alone")

    @property
    def overlaps(self) -> bool:
        """Whether a step leaves a transfer in flight for the next."""
        return bool(self.options.get("overlap_param_gather"))


_TUNED = {"gradient_as_bucket_view": True}
_SHARDED = {"grad_sync": "reduce_scatter"}
_OVERLAPPED = {**_SHARDED, "overlap_param_gather": True}

CONTENDERS = {
    "ddp": Contender("ddp"),
    "tuned_ddp": Contender("ddp", _TUNED),
    "ddp_bf16_hook": Contender("ddp", _TUNED, hook="bf16"),
    "ddp_fp16_hook": Contender("ddp", _TUNED, hook="fp16"),
    "ddp_zero": Contender("zero", _TUNED),
    "fsdp2": Contender("fsdp2"),
    "deepspeed": Contender("deepspeed"),
    "deepspeed_bf16": Contender("deepspeed", in_bf16=True),
    "no_comm": Contender("apart"),
    "one_rank": Contender("alone"),
    "all_reduce": Contender("coll"),
    "reduce_scatter": Contender("coll", _SHARDED),
    "zero1": Contender("coll", {**_SHARDED, "shard_gradients": False}),
    "overlap": Contender("coll", _OVERLAPPED),
    "masters": Contender("coll", {**_SHARDED, "master_weights": True}, in_bf16=True),
    "bf16": Contender("coll", {"compression": "bf16"}),
    "fp16": Contender("coll", {"compression": "fp16"}),
    "overlap_bf16": Contender("coll", {**_OVERLAPPED, "compression": "bf16"}),
    "powersgd": Contender("coll", {"compression": "powersgd"}),
    "local_sgd": Contender("coll", {"grad_sync": "local_sgd", "sync_every": 16}),
    "delayed": Contender("coll", {"grad_sync": "local_sgd", "sync_every": 16, "outer_delay": 8}),
    "diloco": Contender("coll", {"grad_sync": "local_sgd", "sync_every": 16, "outer_lr": 0.7, "outer_momentum": 0.9}),
    "deterministic": Contender("coll", {**_SHARDED, "deterministic": True}),
    "invariant": Contender("coll", {**_SHARDED, "deterministic": "invariant"}),
}


def contender(spec: str) -> Contender:
    """Read ``name``, or a variant such as ``all_reduce:bucket_mb=8,pin_cpus=auto``, or a twin, ``name:again``."""
    name, _, changes = spec.partition(":")
    if name not in CONTENDERS:
        raise ValueError(f"There is no contender {name!r}. Choose from {', '.join(CONTENDERS)}.")
    base = CONTENDERS[name]
    if changes in ("", "again"):
        return base
    pairs = [change.split("=") for change in changes.split(",")]
    if any(len(pair) != 2 for pair in pairs) or base.kind not in ("coll", "ddp", "zero"):
        raise ValueError(f"Cannot read {spec!r}. Our contenders and ddp's take options, as in all_reduce:bucket_mb=8.")
    return replace(base, options={**base.options, **{key: yaml.safe_load(value) for key, value in pairs}})
