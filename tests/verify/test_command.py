"""``lightning-coll-verify``, on each bundled recipe."""

import os
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.cli.commands import alone

TINY_GPT = "model.width=16 model.layers=1 model.context=16 data.path=text.txt"
SMALL = {
    "gpt": f"{TINY_GPT} data.batch_size=8 data.val_windows=16 strategy=invariant",
    "gpt_lean": f"{TINY_GPT} data.shard_bytes=1024 data.val_bytes=1024",
    "digits": "model.channels=4 data.batch_size=64",
    "gan": "model.width=8 data.batch_size=512",
    "finetune": "model.name=tiny data.tokenizer=distilbert/distilgpt2 data.path=text.txt data.context=4",
}


def command(*arguments):
    return alone(*arguments, "strategy.hang_timeout_s=120", module="lightning_coll.cli.verify")


def save_tiny_gpt2():
    import transformers

    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", sorted(Path(file.name).stem for file in (files("lightning_coll.conf") / "recipe").iterdir())
)
def test_recipe_passes(recipe):
    if recipe == "finetune":
        save_tiny_gpt2()
    Path("text.txt").write_text(topics["specialnames"][: 600 if recipe == "finetune" else 8000], encoding="utf-8")
    before = os.listdir()
    outcome = command(f"recipe={recipe}", *SMALL[recipe].split())
    print(outcome.output)
    assert outcome.code == 0 and os.listdir() == before
    assert outcome.output.count(" passed ") >= (5 if recipe == "gpt" else 3 if recipe == "gpt_lean" else 4)


@pytest.mark.slow
def test_a_fault_in_a_config_of_the_user_exits_with_1():
    Path("job.yaml").write_text(
        "defaults: [lightning_coll, _self_]\nmodel: {_target_: tests.verify.test_faults.ShardsByHand}\n"
    )
    outcome = command("--config-name", "job.yaml", "trainer.devices=3")
    assert outcome.code == 1 and "ShardsByHand on 3 CPU ranks: FAILED data" in outcome.output, outcome.output


@pytest.mark.parametrize(("argument", "words"), [("model.heads=5", "must divide"), ("--multirun", "one config")])
def test_a_mistake_exits_with_2(argument, words):
    outcome = command(argument)
    assert outcome.code == 2 and words in outcome.output and "Traceback" not in outcome.output, outcome.output
    assert os.listdir() == []
