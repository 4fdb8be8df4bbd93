"""``fabric.save`` and ``fabric.load``, among modes, world sizes and stock ``ddp``."""

from pathlib import Path

import pytest
import torch

from lightning_coll import CheckpointError
from tests.fabric.kit import batch, make_fabric, net, weights
from tests.harness import run_ranks

SHARDED = {"grad_sync": "reduce_scatter", "overlap_param_gather": True}


def build(options, seed=0):
    fabric = make_fabric(options)
    model = net(seed)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    return fabric, {"model": model, "optimizer": optimizer, "step": 0}


def train(fabric, state, until):
    while state["step"] < until:
        fabric.backward(state["model"](batch(fabric, state["step"])).square().mean())
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["step"] += 1


def save_and_resume():
    lossy = {"compression": "powersgd", "powersgd_rank": 1}
    for number, (writer, reader) in enumerate([(SHARDED, SHARDED), (SHARDED, None), (None, SHARDED), (lossy, lossy)]):
        fabric, state = build(writer)
        train(fabric, state, 2)
        fabric.save(f"{number}.ckpt", {**state, "note": "left over"})
        train(fabric, state, 4)
        expected = weights(state["model"])
        fabric, resumed = build(reader, seed=1)
        remainder = fabric.load(f"{number}.ckpt", resumed)
        assert reader is None or remainder == {"note": "left over"}
        train(fabric, resumed, 4)
        assert torch.equal(weights(resumed["model"]), expected), number

    fabric, state = build(SHARDED)
    train(fabric, state, 1)
    fabric.save("raw.ckpt", state["model"].state_dict())
    net(1).load_state_dict(torch.load("raw.ckpt"))
    if fabric.global_rank == 1:
        fabric.load_raw("raw.ckpt", alone := net(1))
        assert torch.equal(weights(alone), weights(state["model"]))
    torch.save({"rank": fabric.global_rank}, own := f"rank{fabric.global_rank}.pt")
    assert fabric.load(own) == {"rank": fabric.global_rank}
    with pytest.raises(KeyError, match="absent"):
        fabric.load("0.ckpt", {"absent": 0})
    with pytest.raises(CheckpointError, match="could not write"):
        fabric.save("raw.ckpt/below-a-file.ckpt", state)
    if fabric.global_rank == 0:
        Path("cut.ckpt").write_bytes(Path("0.ckpt").read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="damaged"):
        fabric.load("cut.ckpt", state)


def load_and_save_again():
    fabric, state = build(SHARDED, seed=1)
    fabric.load("0.ckpt", state)
    fabric.save("again.ckpt", state)


def test_files_resume_exactly_and_hold_the_whole_state():
    run_ranks(save_and_resume, 2)
    run_ranks(load_and_save_again, 3)
    stock, again = torch.load("2.ckpt"), torch.load("again.ckpt")
    torch.testing.assert_close(again["optimizer"]["state"], stock["optimizer"]["state"], rtol=0, atol=0)
    torch.testing.assert_close(again["model"], stock["model"], rtol=0, atol=0)
