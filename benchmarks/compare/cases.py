"""What is trained, by whom, and for how long."""

from dataclasses import dataclass, replace

import torch

from benchmarks.compare.models import Stack, Transformer
from benchmarks.compare.sections import counted


@dataclass(frozen=True)
class Recipe:
    """The GPT recipe of examples/, with its own data and optimizer. ``small`` cuts it to a toy."""

    small: bool = False

    def __str__(self) -> str:
        return "a toy form of the GPT recipe" if self.small else "the GPT recipe"


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    kind: str = "speed"
    """What is measured: "speed", "memory", "scaling", "quality" or "waits"."""
    model: Transformer | Stack | Recipe
    contenders: tuple[str, ...]
    """The first is the baseline of the ratios."""
    larger: Stack | None = None
    """For scaling: the model with ten times as much."""
    world: int = 2
    ddp_world: int | None = None
    """For memory: fewer ranks for ddp, of which each holds the same however many there are."""
    device: str = "cpu"
    rate: str | None = None
    """The shaped link's rate; ``None`` is loopback."""
    fused: bool = False
    muon: bool = False
    """Muon for the blocks' matrices and AdamW for the rest, as two optimizers."""
    accumulation: int = 1
    validation_batches: int = 0
    """Each step is followed by a validation of this many batches per rank, and timed with it."""
    launches: int = 1
    """Times that the whole case runs, on fresh processes."""
    warm_up: int = 2
    """Steps between the first and the first measured one. ddp rebuilds its buckets in the second."""
    rounds: int = 1
    """Samples per launch."""
    steps: int = 1
    """Measured steps in a sample."""
    lead_in: int = 0
    """Steps before those, to refill the caches."""

    def __str__(self) -> str:
        facts = [str(self.model) + (f", and {self.larger}" if self.larger else "")]
        if not isinstance(self.model, Recipe):
            facts += [self.model.batch, "fused AdamW" if self.fused else "default AdamW"]
        if self.muon:
            facts.append("Muon for the blocks' matrices")
        if self.accumulation > 1:
            facts.append(f"{self.accumulation} batches per rank and step")
        if self.validation_batches:
            facts.append(f"{self.validation_batches} validation batches per rank and step")
        ranks = counted(self.world, f"{self.device.upper()} rank")
        text = "; ".join([*facts, f"{ranks} {f'over a {self.rate} link' if self.rate else 'on one host'}"])
        return text[0].upper() + text[1:] + (f" (ddp on {self.ddp_world})" if self.ddp_world else "")

    def same_task(self, other: "Case") -> bool:
        """Whether a target that was set for one holds for the other."""
        same_sample = "local_sgd" not in other.contenders or self.steps == other.steps  # one average in each
        return same_sample and (self.model, self.world, self.rate) == (other.model, other.world, other.rate)

    def toy(self) -> "Case":
        """The same case at a size that only shows that it runs."""
        toys = {Transformer: Transformer(1, 64, 64, 8), Stack: Stack(2, 16), Recipe: Recipe(small=True)}
        model, larger = toys[type(self.model)], self.larger and Stack(20, 16)
        return replace(self, model=model, larger=larger, launches=1, warm_up=1, rounds=2, steps=2, lead_in=0)


_OURS = ("all_reduce", "reduce_scatter")
_PEERS = ("tuned_ddp", "ddp", "ddp_zero", "fsdp2", "deepspeed")
_HOOKED = ("ddp_bf16_hook", "ddp_fp16_hook")

_MAIN = Case(
    name="main", model=Transformer(), contenders=(*_PEERS, *_OURS, "no_comm", "one_rank"), launches=3, rounds=9
)
_HEAVY = Case(
    name="heavy", model=Transformer(batch_size=8), contenders=("tuned_ddp", "ddp_zero", *_OURS), warm_up=1, rounds=7
)
_TINY = Case(
    name="tiny",
    model=Stack(layers=4, width=64),
    contenders=(*_PEERS, "tuned_ddp:again", *_OURS, "no_comm"),
    launches=6,
    warm_up=20,
    rounds=15,
    steps=20,
    lead_in=3,
)
_TENSORS = Case(
    name="tensors", model=Stack(layers=1000, width=32), contenders=(*_PEERS, "tuned_ddp:again", *_OURS), rounds=15
)
_VALIDATION = replace(
    _TINY,
    name="validation",
    contenders=("tuned_ddp", "tuned_ddp:again", *_OURS),
    validation_batches=100,
    launches=3,
    warm_up=2,
    steps=1,
    lead_in=0,
)
_SHAPED = Case(
    name="shaped",
    model=Transformer(),
    contenders=("tuned_ddp", "ddp_zero", "fsdp2", *_HOOKED, *_OURS, "overlap", "bf16", "overlap_bf16", "powersgd"),
    rate="1gbit",
    fused=True,
    warm_up=1,
    rounds=7,
)
# A sample holds exactly one average, and opens with it: a delayed one must not travel while its ranks are paused.
_LOCAL_SGD = replace(
    _SHAPED,
    name="local_sgd",
    contenders=("no_comm", "local_sgd", "delayed", "one_rank"),
    warm_up=14,
    rounds=5,
    steps=16,
)
_INVARIANT = replace(
    _MAIN,
    name="invariant",
    contenders=("deterministic", "invariant", "tuned_ddp"),
    accumulation=2,
    launches=1,
    rounds=12,
)
_MEMORY = Case(
    name="memory",
    kind="memory",
    model=Transformer(width=1024, vocabulary=2048),
    contenders=("tuned_ddp", "ddp_zero", "fsdp2", "deepspeed", *_OURS),
    world=4,
    fused=True,
    launches=3,
    warm_up=1,
)
_MASTERS = replace(
    _MEMORY, name="masters", contenders=("tuned_ddp", "deepspeed_bf16", "masters"), world=8, ddp_world=2, launches=1
)
_MUON = Case(name="muon", model=_MEMORY.model, contenders=_OURS, fused=True, muon=True, warm_up=0, rounds=3)
_MORE_PARAMETERS = Case(
    name="parameters_x10",
    kind="scaling",
    model=Stack(16, 440),
    larger=Stack(16, 1392),
    contenders=("tuned_ddp", *_OURS),
    launches=3,
    warm_up=1,
    rounds=2,
)
_MORE_TENSORS = replace(_MORE_PARAMETERS, name="tensors_x10", model=Stack(1000, 32), larger=Stack(10000, 32))
# Each of the rounds is one seed. The steps end on an average of local_sgd.
_QUALITY = Case(
    name="quality",
    kind="quality",
    model=Recipe(),
    contenders=("all_reduce", "bf16", "fp16", "powersgd", "local_sgd", "delayed", "diloco"),
    steps=320,
)

_GPUS = torch.cuda.device_count()
_GPU_MAIN = Case(
    name="gpu_main",
    model=Transformer(batch_size=32),
    contenders=("ddp", "tuned_ddp", "ddp_zero", "fsdp2", "deepspeed", *_OURS, "overlap"),
    world=max(_GPUS, 1),
    device="cuda",
    fused=True,
    warm_up=10,
    rounds=15,
    steps=10,
    lead_in=2,
)
_GPU_TINY = replace(_GPU_MAIN, name="gpu_tiny", model=_TINY.model, contenders=("ddp", "tuned_ddp", *_OURS))
_GPU_TENSORS = replace(_GPU_TINY, name="gpu_tensors", model=_TENSORS.model, warm_up=3, steps=2, lead_in=0)
_GPU_INVARIANT = replace(_GPU_MAIN, name="gpu_invariant", contenders=_INVARIANT.contenders, accumulation=2, steps=4)
_GPU_MEMORY = replace(_MEMORY, name="gpu_memory", device="cuda")
# One rank would skip the very calls whose waits are counted, so two share a single GPU.
_GPU_WAITS = replace(
    _GPU_TINY, name="gpu_waits", kind="waits", contenders=("ddp", *_OURS, "overlap", "bf16"), world=max(_GPUS, 2)
)

GROUPS = {
    "speed": (_MAIN, _HEAVY, _TINY, _TENSORS, _VALIDATION, _SHAPED, _LOCAL_SGD, _INVARIANT, _MUON),
    "memory": (_MEMORY,),
    "masters": (_MASTERS,),
    "scaling": (_MORE_PARAMETERS, _MORE_TENSORS),
    "quality": (_QUALITY,),
    "gpu": (_GPU_MAIN, _GPU_TINY, _GPU_TENSORS, _GPU_INVARIANT, _GPU_MEMORY, _GPU_WAITS),
}
CASES = {case.name: case for group in GROUPS.values() for case in group}
