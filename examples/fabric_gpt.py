"""A GPT in a Fabric loop: ``python -m lightning_coll.examples.fabric_gpt``. Run it again, and it resumes."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_coll.examples.gpt import GPT
from lightning_coll.examples.text import Windows, manual
from lightning_coll.fabric import CollStrategy

BATCH_SIZE, ACCUMULATION, WARMUP_STEPS, CONTEXT = 8, 2, 50, 64


def loss_of(fabric: Fabric, model: nn.Module, windows: Windows, indices: Tensor) -> Tensor:
    tokens = fabric.to_device(torch.stack([windows[index] for index in indices.tolist()]))
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def train(fabric: Fabric, out: Path, steps: int, save_every: int) -> None:
    windows = Windows(manual().encode(), CONTEXT)
    held_out = BATCH_SIZE * fabric.world_size
    fabric.seed_everything(0, verbose=False)
    with fabric.init_module():
        gpt = GPT(CONTEXT)
    model, optimizer = fabric.setup(gpt, torch.optim.AdamW(gpt.parameters(), betas=(0.9, 0.95)))
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "step": 0}
    if fabric.broadcast((out / "last.ckpt").exists()):
        fabric.load(out / "last.ckpt", state)
        fabric.print(f"Resuming at step {state['step']}")

    while state["step"] < steps:
        # The samples and the dropout follow from the step, so a resumed run draws the same.
        torch.manual_seed(state["step"] * fabric.world_size + fabric.global_rank)
        progress = (state["step"] + 1) / WARMUP_STEPS
        optimizer.param_groups[0]["lr"] = 6e-3 * min(progress, progress**-0.5)
        for micro_batch in range(1, ACCUMULATION + 1):
            indices = torch.randint(held_out, len(windows), (BATCH_SIZE,))
            with fabric.no_backward_sync(model, enabled=micro_batch < ACCUMULATION):
                fabric.backward(loss_of(fabric, model, windows, indices) / ACCUMULATION)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1

        if state["step"] % save_every == 0 or state["step"] == steps:
            model.eval()
            with torch.no_grad():
                own = torch.arange(fabric.global_rank, held_out, fabric.world_size)
                loss = fabric.all_reduce(loss_of(fabric, model, windows, own))
            model.train()
            fabric.print(f"Step {state['step']}: validation loss {loss:.3f}")
            fabric.save(out / "last.ckpt", state)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--out", type=Path, default=Path("outputs/fabric_gpt"))
    options = parser.parse_args(arguments)
    fabric = Fabric(devices=options.devices, strategy=CollStrategy(grad_sync="reduce_scatter"))
    fabric.launch(train, options.out, options.steps, options.save_every)


if __name__ == "__main__":
    main()
