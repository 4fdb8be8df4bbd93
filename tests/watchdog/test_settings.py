"""Ranks that were started differently are refused before the first step."""

import os

import pytest

from lightning_coll import RankMismatchError
from tests.harness import make_trainer
from tests.watchdog.drill import Ending, Scripted, loader

CASES = [
    ("strategy", "bucket_mb", 25, 1, "bucket_mb: 25.0 on ranks 0-1; 1.0 on rank 2"),
    ("strategy", "grad_sync", "all_reduce", "torch_ddp", "'all_reduce' on ranks 0-1; 'torch_ddp' on rank 2"),
    ("strategy", "hang_timeout_s", 900, None, "hang_timeout_s: 900.0 on ranks 0-1; None on rank 2"),
    ("strategy", "seed", 1, 2, "seed: 1 on ranks 0-1; 2 on rank 2"),
    ("strategy", "deterministic", None, True, "deterministic: None on ranks 0-1; True on rank 2"),
    ("strategy", "groups", None, {"a": [0]}, "rank 2: CollStrategy(groups={'a': [0]})"),
    ("trainer", "accumulate_grad_batches", 1, 2, "accumulate_grad_batches: 1 on ranks 0-1; 2 on rank 2"),
    ("trainer", "max_steps", 3, 4, "max_steps: 3 on ranks 0-1; 4 on rank 2"),
    ("trainer", "max_epochs", 1, 2, "max_epochs: 1 on ranks 0-1; 2 on rank 2"),
    ("trainer", "limit_train_batches", 4, 5, "limit_train_batches: 4 on ranks 0-1; 5 on rank 2"),
    ("module", "lr", 0.1, 0.2, "lr (optimizer 0, group 0): 0.1 on ranks 0-1; 0.2 on rank 2"),
]


def prepare(where, name, usual, odd):
    given = {"strategy": {}, "trainer": {"max_steps": 3}, "module": {}}
    given[where][name] = odd if os.environ["LOCAL_RANK"] == "2" else usual
    return make_trainer(given["strategy"], **given["trainer"]), Scripted(**given["module"])


def try_each():
    messages = []
    *refused, allowed = [prepare(*case[:4]) for case in [*CASES, ("strategy", "num_threads", 1, 2)]]
    for trainer, module in refused:
        with pytest.raises(RankMismatchError) as caught:
            trainer.fit(module, loader())
        assert trainer.global_step == 0
        messages.append(str(caught.value))
    allowed[0].fit(allowed[1], loader())
    return messages


def test_each_difference_is_shown_on_every_rank_and_one_of_the_host_is_allowed():
    ending = Ending(3, try_each)
    ending.assert_healthy()
    for messages in ending.values:
        for case, message in zip(CASES, messages, strict=True):
            assert case[-1] in message
            assert case[1] == "groups" or len(message.splitlines()) == 3


def test_a_refusal_ends_every_rank():
    def run():
        trainer, module = prepare("module", "lr", 0.1, 0.2)
        trainer.fit(module, loader())

    ending = Ending(3, run)
    assert ending.codes == [1, 1, 1]
    assert all("Ranks were started with different optimizer settings" in output for output in ending.outputs)
