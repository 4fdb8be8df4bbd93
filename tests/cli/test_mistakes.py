"""A mistake gives a few lines, once, before any rank starts."""

import json
from pathlib import Path

import pytest

from lightning_coll.cli.mistakes import describe
from tests.cli.commands import QUIET, alone, launched, succeeded

MINE = "--config-dir=conf model=mine data=mine"


def only_message(outcome):
    assert outcome.code == 2 and "Traceback" not in outcome.output, outcome.output
    assert outcome.output.count("Error:") >= 1 and outcome.output.count("\nError") <= 1, outcome.output
    return outcome.output[outcome.output.index("Error: ") :]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("strategy=reduce_scater", ["Did you mean 'reduce_scatter'?", "all_reduce, invariant"]),
        ("strategy.buket_mb=3", ["Did you mean 'strategy.bucket_mb'?"]),
        ("+strategy.buket_mb=3", ["strategy: ", "Did you mean 'bucket_mb'?"]),
        ("max_steps=3", ["Did you mean 'trainer.max_steps'?"]),
        ("recipie=gan", ["Did you mean 'recipe'?"]),
        ("+sed=1", ["Did you mean 'seed'?"]),
        ("strategy.bucket_mb=big", ["strategy.bucket_mb", "'big'"]),
        ("strategy.compression=bf61", ["Did you mean 'bf16'?", "'powersgd'"]),
        ("strategy.sync_every=4", ["has no effect", "local_sgd"]),
        ("strategy=invariant trainer.devices=9", ["micro_batches_per_step", "at most 8 ranks"]),
        ("trainer.precision=bf16-mixd", ["trainer.precision", "Did you mean 'bf16-mixed'?"]),
        ("trainer.accumulate_grad_batches=0", ["trainer.accumulate_grad_batches=0"]),
        ("model.heads=5", ["heads=5 must divide width=96"]),
        ("model.lr=${vars.rate}", ["model.lr", "vars.rate"]),
        ("model._target_=nowhere.Model", ["model", "nowhere"]),
        ("data.path=absent.txt", ["absent.txt does not exist"]),
        ("ckpt_path=absent.ckpt", ["absent.ckpt"]),
        ("callbacks=[checkpoint,rank_loging]", ["Did you mean 'rank_logging'?"]),
        ("--trainer.max_steps=3", ["write trainer.max_steps=3"]),
        ("--seed 3", ["write seed=VALUE"]),
        ("--config-dir=absent", ["absent does not exist"]),
        (f"{MINE} model.lr=0", ["ZeroDivisionError", "mine.py, line"]),
    ],
)
def test_mistake_is_explained_before_any_rank_starts(arguments, said, project):
    message = only_message(alone(*arguments.split()))
    assert all(words in message for words in said), message
    assert len(message.splitlines()) <= 6
    assert not list(Path().rglob("rank*.log"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("trainer:\n  max_step: 3\n", ["'job.yaml'", "Did you mean 'trainer.max_steps'?"]),
        ("trainr:\n  max_steps: 3\n", ["Did you mean 'trainer'?"]),
        ("trainer:\n\tmax_steps: 3\n", ["not valid YAML", "job.yaml", "line 3"]),
        ("seed: 1\nseed: 2\n", ["duplicate key seed"]),
        ("seed: 1\n", ["No model is chosen"]),
    ],
)
def test_mistake_in_a_file_is_explained(text, said):
    Path("job.yaml").write_text(f"defaults: [lightning_coll, _self_]\n{text}")
    message = only_message(alone("--config-name", "job.yaml"))
    assert all(words in message for words in said), message


def test_under_a_launcher_later_ranks_leave_the_word_to_the_first(monkeypatch):
    # This launcher ends no rank, so here the second one is ended where it would wait for that.
    monkeypatch.setattr("lightning_coll.cli.mistakes.time", type("Clock", (), {"sleep": lambda seconds: exit(143)}))
    first, second = launched(2, "strategy.bucket_mb=0")
    assert "bucket_mb=0.0" in only_message(first)
    assert (second.code, second.output) == (143, "")


def test_unknown_monitor_is_named(project):
    (outcome,) = launched(1, *project, *QUIET, "trainer.max_steps=1", "monitor=val_los", "hydra.run.dir=run")
    assert "Did you mean 'val_loss'?" in only_message(outcome)
    assert "val_loss" in json.loads(Path("run/result.json").read_text())["metrics"]  # the run is not lost


@pytest.mark.parametrize(
    ("argument", "said"),
    [("trainer.val_check_interval=1e5", "`val_check_interval` (100000)"), ("data.context=65", "model.context=64")],
)
def test_mistake_that_only_fit_can_find_is_explained(argument, said):
    (outcome,) = launched(1, *QUIET, argument)
    assert said in only_message(outcome)


def test_checkpoint_of_another_model_is_explained():
    arguments = (*QUIET, "recipe=gan", "trainer.max_steps=2", "hydra.run.dir=run")
    succeeded(*launched(1, *arguments))
    message = only_message(*launched(1, *arguments, "model.width=8"))
    assert "last.ckpt" in message and "generator.0.weight" in message and "ckpt_path=null" in message
    assert len(message.splitlines()) <= 4


def test_fault_in_a_training_step_keeps_its_traceback(project, monkeypatch):
    monkeypatch.setattr("torch.nn.Dropout.forward", lambda *_: int("fault"))
    (outcome,) = launched(1, *project, *QUIET)
    assert outcome.code == 1 and "Traceback" in outcome.output and "in training_step" in outcome.output


def test_diverged_run_ends_with_the_guards_report_alone(project):
    (outcome,) = launched(1, *project, *QUIET, "model.lr=1e30")
    assert outcome.code == 1 and "Error: A NaN or inf" in outcome.output and "Traceback" not in outcome.output


def test_users_line_is_named_rather_than_the_standard_librarys():
    with pytest.raises(ValueError) as caught:
        json.loads("{")
    assert f"Raised in {__file__}, line" in describe(caught.value)


def test_traceback_is_there_on_request(project, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    outcome = alone(*project, "model.lr=0")
    assert outcome.code == 1 and "Traceback" in outcome.output and "1 / lr" in outcome.output


def test_help_lists_groups_and_overrides():
    text = succeeded(alone("--help"))
    assert "recipe: digits, finetune, gan, gpt" in text and "trainer.devices=" in text and "reduce_scatter" in text
