"""Values and command lines as people type them."""

from datetime import timedelta

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from lightning.pytorch import Trainer

from lightning_coll import ConfigError
from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.cli.command_line import normalize
from lightning_coll.cli.values import read_arguments
from lightning_coll.examples.gpt import GPT


@pytest.mark.parametrize(
    ("target", "key", "typed", "meant"),
    [
        (Trainer, "max_steps", 1e3, 1000),
        (Trainer, "max_steps", "1e3", 1000),
        (Trainer, "max_epochs", "25", 25),
        (Trainer, "max_epochs", "off", None),
        (Trainer, "precision", "BF16", "bf16"),
        (Trainer, "precision", "BF16_Mixed", "bf16-mixed"),
        (Trainer, "logger", "off", False),
        (Trainer, "deterministic", "WARN", "warn"),
        (Trainer, "devices", "2", 2),
        (Trainer, "devices", "0,1", "0,1"),
        (Trainer, "limit_val_batches", "1", 1),
        (Trainer, "limit_val_batches", "1.0", 1.0),
        (Trainer, "limit_val_batches", 1.0, 1.0),
        (Trainer, "val_check_interval", 1e3, 1000),
        (Trainer, "max_time", "00:01:00:00", "00:01:00:00"),
        (Trainer, "gradient_clip_val", False, None),
        (RankZeroCheckpoint, "every_n_train_steps", 1e2, 100),
        (RankZeroCheckpoint, "save_last", "Link", "link"),
        (RankZeroCheckpoint, "train_time_interval", 600, timedelta(minutes=10)),
        (GPT, "lr", "3e-4", 3e-4),
        (GPT, "dropout", 0, 0.0),
        (GPT, "prompt", 1984, "1984"),
    ],
)
def test_value_is_read_as_meant(target, key, typed, meant):
    read = read_arguments("", target, {key: typed})[key]
    assert (read, type(read)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("key", "typed"), [("width", 2.5), ("width", "wide"), ("width", True), ("lr", "0,001"), ("lr", "nan"), ("lr", None)]
)
def test_value_that_means_nothing_is_refused_by_name(key, typed):
    with pytest.raises(ConfigError, match=f"model.{key}={typed}: expected"):
        read_arguments("model.", GPT, {key: typed})


@pytest.mark.parametrize(
    "name",
    ["café crème.txt", "my text (1).txt", "a,b.txt", "[draft].txt", "epoch=0-step=1.ckpt", "l'été", "日本語", "50%#"],
)
def test_path_reaches_the_config_whole(name, tmp_path):
    (tmp_path / name).touch()
    for path in (name, str(tmp_path / name)):
        (override,), _ = normalize([f"data.path={path}"])
        assert OverridesParser.create().parse_override(override).value() == path


def test_sweep_may_list_paths_with_accents_and_have_its_flag_anywhere():
    (paths, seed, flag), _ = normalize(["data.path=é.txt,b.txt", "-m", "seed=1,2"])
    assert list(OverridesParser.create().parse_override(paths).sweep_string_iterator()) == ["'é.txt'", "'b.txt'"]
    assert (seed, flag) == ("seed=1,2", "-m")
