"""What a config takes from the environment is saved as a reference, and comes back on loading."""

import argparse
import base64
import dataclasses
import functools
import os
import pickle
import subprocess
from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf

from lightning_coll import CollStrategy, get_logger
from lightning_coll.callbacks import RankLogging, RankZeroCheckpoint
from lightning_coll.engines.hydra_jobs.containers import without_omegaconf
from lightning_coll.engines.hydra_jobs.environment import concealed, revealed, watch
from lightning_coll.process import env_values
from tests.checkpoints.test_plain import Stateful
from tests.checkpoints.toy import At, Toy, assert_same, fit, read, toy_trainer, weights
from tests.cli.commands import QUIET, alone, launched, succeeded
from tests.harness import run_ranks
from tests.versions import SAFELY

SECRET = "made-up-value-0123456789"


@pytest.fixture(autouse=True)
def variables():
    """Only forked processes read them, so that this one notes none."""
    os.environ.update(TOKEN=SECRET, PIN="hunter2", WIDTH="16", FOLD="a", SIZES="[64,128,256]", NAMES="[first,second]")


def files_with(text):
    return [str(path) for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


ENTRIES = {
    "token": ("${oc.env:TOKEN}", "${oc.env:TOKEN}"),
    "header": ("Bearer ${token}", "Bearer ${oc.env:TOKEN}"),
    "listed": (["${header}"], ["Bearer ${oc.env:TOKEN}"]),
    "short": ("pin=${oc.env:PIN}", "pin=${oc.env:PIN}"),
    "letter": ("data_${oc.env:FOLD}", "data_${oc.env:FOLD}"),
    "fallback": ("${oc.env:UNSET,${oc.env:TOKEN}}", "${oc.env:TOKEN}"),
    "no_fallback": ("${oc.env:PIN,${oc.env:TOKEN}}", "${oc.env:PIN}"),
    "default": ("${oc.env:UNSET,plain}", "plain"),
    "count": ("${oc.env:WIDTH}", "16"),
    "numbers": ("${oc.decode:${oc.env:SIZES}}", [64, 128, 256]),
    "words": ("${oc.decode:${oc.env:NAMES}}", "${oc.decode:${oc.env:NAMES}}"),
    "by_chance": ("hunter2", "hunter2"),
}


def test_each_way_of_reading_a_variable_is_saved_as_a_reference_that_gives_the_value_back():
    def run():
        config = OmegaConf.create({key: given for key, (given, _) in ENTRIES.items()})
        saved, references = concealed(config)
        assert saved == {key: expected for key, (_, expected) in ENTRIES.items()}
        loaded = revealed(pickle.loads(pickle.dumps(saved)), references)
        assert loaded == without_omegaconf(config) and loaded.header == f"Bearer {SECRET}"

        OmegaConf.register_new_resolver("encode", lambda text: base64.b64encode(text.encode()).decode())
        assert concealed(OmegaConf.create(["${encode:${oc.env:TOKEN}}"]))[0] == ["<computed from ${oc.env:TOKEN}>"]

        saved, references = concealed(OmegaConf.create(["${oc.env:TOKEN,null}", "${oc.env:PIN,open}"]))
        del os.environ["TOKEN"], os.environ["PIN"]
        assert revealed([*saved, "${oc.env:WIDTH}"], references) == [None, "open", "${oc.env:WIDTH}"]

    run_ranks(run, 1)


@dataclasses.dataclass(frozen=True)
class Hub:
    token: str


def test_values_are_found_in_what_instantiate_has_made_of_them():
    def run():
        watch()
        os.environ["DATA"] = os.getcwd()
        made = instantiate({"token": "${oc.env:TOKEN}", "pin": "${oc.env:PIN}", "data": "${oc.env:DATA}"})
        holders = [Hub(made.token), argparse.Namespace(pin=made.pin), functools.partial(print, end=made.token)]
        (hub, namespace, call, data), _ = concealed([*holders, made.data])
        assert (hub.token, namespace.pin) == ("${oc.env:TOKEN}", "${oc.env:PIN}")
        assert (call.keywords, data) == ({"end": "${oc.env:TOKEN}"}, os.getcwd())
        assert holders[0].token == SECRET

        strategy = pickle.dumps(CollStrategy())  # as for a spawned rank
        env_values._references.clear()
        pickle.loads(strategy)
        assert SECRET.encode() not in strategy and env_values.conceal(SECRET) == "${oc.env:TOKEN}"

    run_ranks(run, 1)


class Client(Toy):
    def __init__(self, token, cfg):
        super().__init__()
        self.save_hyperparameters()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["url"] = f"https://me:{self.hparams.token}@hub"

    def on_load_checkpoint(self, checkpoint):
        self.url = checkpoint["url"]


def train(steps, model):
    speak = At("on_train_batch_start", 1, lambda _: get_logger("app").warning("using %s", model.hparams.token))
    callbacks = [RankLogging(), RankZeroCheckpoint("run", every_n_train_steps=2, save_last=True), speak]
    return fit(*callbacks, model=model, logger=CSVLogger("."), max_steps=steps, ckpt_path="last")


def test_no_file_of_a_run_has_the_value_and_the_run_loads_and_resumes():
    def run():
        config = OmegaConf.create({"token": "${oc.env:TOKEN}", "hub": {"header": "Bearer ${token}"}})
        expected = weights(fit(max_steps=4))
        train(2, Client(config.token, config.hub))
        model = Client.load_from_checkpoint("run/last.ckpt", **SAFELY)
        assert model.hparams.cfg.header == f"Bearer {SECRET}"
        os.environ["TOKEN"] = f"new-{SECRET[::-1]}"  # a file gets no value that its writer did not know
        assert Client.load_from_checkpoint("run/last.ckpt").hparams.cfg.header == "Bearer ${oc.env:TOKEN}"
        model = Client(config.token, config.hub)
        assert_same(weights(train(4, model)), expected)
        assert model.url == f"https://me:new-{SECRET[::-1]}@hub"
        del os.environ["TOKEN"]
        assert Client.load_from_checkpoint("run/last.ckpt", **SAFELY).hparams.token == "${oc.env:TOKEN}"

    run_ranks(run, 1)
    assert files_with(SECRET) == files_with(SECRET[::-1]) == []
    assert {Path(path).name for path in files_with("${oc.env:TOKEN}")} >= {"last.ckpt", "hparams.yaml", "rank0.log"}
    assert read("run/last.ckpt")["hyper_parameters"]["token"] == "${oc.env:TOKEN}"


def test_an_ordinary_word_is_concealed_only_where_it_was_read():
    def run():
        watch()
        os.environ.update(SPLIT="validation", DB_PASSWORD="sunflower")
        made = instantiate({"split": "${oc.env:SPLIT}", "login": "${oc.env:DB_PASSWORD}"})
        data = {"labels": ["training", "validation"], "monitor": "validation_loss"}
        saved, _ = concealed({"split": made.split, "url": f"me:{made.login}@db", **data})
        assert saved == {"split": "${oc.env:SPLIT}", "url": "me:${oc.env:DB_PASSWORD}@db", **data}

    run_ranks(run, 1)


def test_a_loaders_state_holds_no_value_and_gets_it_back():
    def run():
        os.environ["SET"] = "corpus-2031"
        config = OmegaConf.create({"pin": "${oc.env:PIN}", "token": "${oc.env:TOKEN}", "set": "${oc.env:SET}"})
        first, second = (Stateful(Toy().data, batch_size=4) for _ in range(2))
        first.state = [config, argparse.Namespace(config=config), f"https://{config.token}@hub", f"{config.set}/7"]
        trainer = toy_trainer(max_steps=2, use_distributed_sampler=False)
        trainer.fit(Toy(), first)
        trainer.save_checkpoint("saved.ckpt")
        assert files_with(SECRET) == files_with("hunter2") == []
        assert files_with("corpus-2031/7"), "a place in the data does not follow a variable"
        toy_trainer(max_steps=3, use_distributed_sampler=False).fit(Toy(), second, ckpt_path="saved.ckpt")
        assert second.loaded == without_omegaconf(first.state) and second.loaded[1].config.token == SECRET

    run_ranks(run, 2)


def test_the_command_prints_and_saves_no_value(project):
    Path("mine.py").write_text(Path("mine.py").read_text().replace('("lr")', '("lr", "note")'))
    arguments = (*project, *QUIET, "hydra.run.dir=run", "trainer.max_steps=1", "model.note=${oc.env:TOKEN}")
    assert SECRET not in succeeded(*launched(1, *arguments))
    assert files_with(SECRET) == ["run/seen0.json"], "the model itself writes that one"
    assert torch.load("run/checkpoints/last.ckpt")["hyper_parameters"]["note"] == "${oc.env:TOKEN}"
    assert "note: ${oc.env:TOKEN}" in succeeded(alone(*arguments, "--cfg", "job", "--resolve"))
    assert "model.lr=${oc.env:TOKEN}: expected" in alone(*arguments, "model.lr=${oc.env:TOKEN}").output


def test_no_value_is_on_the_command_line_of_a_further_rank(project):
    def only_show_commands():
        class Shown(subprocess.Popen):
            def __init__(self, command, **options):
                if "LOCAL_RANK" in (options.get("env") or ()):
                    print(command)
                    os._exit(0)
                super().__init__(command, **options)

        subprocess.Popen = Shown

    arguments = (*project, "model.note=${oc.env:TOKEN}", "hydra.run.dir=run-${oc.env:TOKEN}")
    output = succeeded(alone(*arguments, before=only_show_commands))
    assert "model.note=${oc.env:TOKEN}" in output and SECRET not in output
