"""``recipe=gpt_lean``, and the parts that it is made of."""

import copy
import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from lightning_coll.examples.documents import PADDING, DocumentStream, pack
from lightning_coll.examples.gpt_lean import PackedGPT
from lightning_coll.examples.muon import MuonAdamW
from lightning_coll.examples.text import manual
from tests.cli.commands import QUIET, launched, succeeded

DOCUMENTS = [b"one\n\n", b"a longer one, which is cut\n\n", b"ab\n\n", b"the last"]


def test_the_ranks_streams_hold_each_target_once():
    text, seen = b"".join(DOCUMENTS) * 9, Counter()
    for rank in range(3):
        torch.manual_seed(0)
        for inputs, targets, _ in DocumentStream(text, len(text), len(text) // 9, 12, rank, 3):
            seen.update(zip(inputs[targets != PADDING].tolist(), targets[targets != PADDING].tolist(), strict=True))
    assert seen == Counter(pair for document in DOCUMENTS * 9 for pair in pairwise(document))


def test_packed_documents_do_not_see_each_other():
    model, rows = PackedGPT(width=16, dropout=0), torch.stack(list(pack(DOCUMENTS, 64)))
    alone = [torch.tensor(list(document)) for document in DOCUMENTS]
    losses = [F.cross_entropy(model(each[None, :-1])[0], each[1:], reduction="none") for each in alone]
    assert len(rows) == 1
    torch.testing.assert_close(model.loss(rows), torch.cat(losses).mean())


def test_the_optimizer_steps_as_torchs_two_do():
    torch.manual_seed(0)
    ours = [torch.zeros(shape, requires_grad=True) for shape in ((24, 8), (8, 24), (5,))]
    theirs, options = copy.deepcopy(ours), {"lr": 0.1, "weight_decay": 0.1}
    optimizers = (
        MuonAdamW([{"params": ours[:2], "muon": True}, {"params": ours[2:]}], **options),
        torch.optim.Muon(theirs[:2], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(theirs[2:], betas=(0.9, 0.95), **options),
    )
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[2], theirs[2])
    for one, other in zip(ours[:2], theirs[:2], strict=True):  # torch orthogonalizes in bf16
        assert (one - other).norm() < 0.03 * other.norm()


@pytest.mark.slow
def test_it_learns_as_its_float32_twin_does():
    Path("text.txt").write_text(manual()[:30000])
    small = "data.path=text.txt", "data.shard_bytes=10000", "model.width=16", "model.layers=1", "model.warmup_steps=5"

    def train(folder, *arguments):
        arguments += "recipe=gpt_lean", "trainer.max_epochs=2", "callbacks.sharded_ema.decay=0.5", *small, *QUIET
        output = succeeded(*launched(2, *arguments, f"hydra.run.dir={folder}"))
        assert all("data is uneven" in line for line in output.splitlines() if "WARNING" in line)
        assert "replicated" not in output and "Whole gradients" not in output
        return json.loads(Path(folder, "result.json").read_text())["metrics"]["val_loss"]

    lean, twin = train("lean"), train("twin", "trainer.precision=32-true", "strategy.master_weights=false")
    assert lean < 4 and lean == pytest.approx(twin, abs=0.01)  # guessing costs ln 256 = 5.5
    saved = torch.load("lean/checkpoints/last.ckpt", "cpu", weights_only=True)
    assert {tensor.dtype for tensor in saved["state_dict"].values()} == {torch.float32}
