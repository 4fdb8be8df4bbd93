"""Each recipe learns, on two ranks."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest
import torch

from lightning_coll.examples.finetune import TokenData, pretrained
from lightning_coll.examples.gpt import GPT
from tests.cli.commands import QUIET, alone, final_digest, launched, succeeded
from tests.versions import SAFELY


def train(*arguments, world=2, folder="run"):
    output = succeeded(*launched(world, *arguments, f"hydra.run.dir={folder}"))
    return json.loads(Path(folder, "result.json").read_text())["metrics"], output


@pytest.mark.slow
def test_gpt_learns_and_reports():
    metrics, output = train("trainer.max_steps=40", "trainer.log_every_n_steps=10", "model.warmup_steps=10")
    with open("run/metrics/version_0/metrics.csv") as file:
        losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
    assert losses[-1] < losses[0] and metrics["val_loss"] < 3  # guessing costs ln 256 = 5.5
    assert metrics["train_loss"] == pytest.approx(losses[-1])  # the closing validation does not lose it
    assert "Epoch 0" in output and "Sample:\nThe " in output and f"Outputs: {Path('run').absolute()}" in output
    assert "WARNING" not in output and "Tip:" not in output
    assert Path("run/rank0.log").exists() and Path("run/rank1.log").exists()
    assert GPT.load_from_checkpoint("run/checkpoints/last.ckpt", **SAFELY).sample("The ").startswith("The ")


def test_gpt_reads_a_relative_path_after_hydra_has_changed_folder():
    Path("l'été (1).txt").write_text("abc" * 2000, "utf-8-sig")
    small = ("model.width=16", "model.context=8", "model.lr=0.03", "model.warmup_steps=5", "model.prompt=ab")
    _, output = train("data.path=l'été (1).txt", "hydra.job.chdir=true", "trainer.max_steps=60", *small, *QUIET)
    assert "abcabcabc" in output


@pytest.mark.slow
def test_digits_are_recognised():
    metrics, _ = train("recipe=digits", "trainer.max_epochs=2", *QUIET)
    assert metrics["val_acc"] > 0.85
    assert metrics["val_acc"] * 357 == pytest.approx(
        round(metrics["val_acc"] * 357), abs=1e-3
    )  # each image counts once


@pytest.mark.parametrize("recipe", [pytest.param("gpt", marks=pytest.mark.slow), "digits"])
def test_recipe_runs_under_invariance(recipe):
    arguments = (f"recipe={recipe}", "strategy=invariant", "strategy.micro_batches_per_step=2", "trainer.max_steps=2")
    outputs = [train(*arguments, *QUIET, "trainer.limit_val_batches=0", world=w, folder=f"on{w}")[1] for w in (1, 2)]
    assert final_digest(outputs[0]) == final_digest(outputs[1])


@pytest.mark.slow
def test_gan_finds_the_ring():
    metrics, _ = train("recipe=gan", "strategy=reduce_scatter", "trainer.max_steps=500", *QUIET)
    assert metrics["val_distance"] < 0.3  # an untrained generator scores above 0.7


@pytest.mark.slow
def test_finetune_lowers_distilgpt2s_loss():
    text = "The lighthouse keeper counts seventeen purple walruses every Tuesday. " * 40
    Path("a.txt").write_text(text)
    data = TokenData("a.txt", context=16, val_windows=2)
    assert pretrained("AutoTokenizer", "distilbert/distilgpt2").decode(data.train_set[0]) in text
    small = ("data.path=a.txt", "data.context=16", "data.val_windows=2", "data.batch_size=1", "model.lr=3e-4")
    metrics, _ = train("recipe=finetune", *small, "trainer.max_steps=2", "trainer.enable_checkpointing=false", *QUIET)
    model = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2")
    tokens = torch.stack(list(data.val_set))
    with torch.no_grad():
        assert metrics["val_loss"] < 0.8 * model(tokens, labels=tokens).loss


@pytest.mark.parametrize(
    ("recipe", "module", "package"),
    [("digits", "sklearn", "scikit-learn"), ("finetune", "transformers", "transformers")],
)
def test_missing_extra_gives_the_install_command(recipe, module, package):
    outcome = alone(f"recipe={recipe}", before=lambda: sys.modules.update({module: None}))
    assert outcome.code == 2 and f"pip install {package}" in outcome.output


def test_plain_script_trains():
    output = succeeded(*launched(2, module="lightning_coll.examples.plain"))
    assert float(re.search(r"Final loss: (\S+)", output)[1]) < 0.5  # it starts near 8
