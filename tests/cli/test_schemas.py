"""The config groups say what the constructors say."""

import inspect
from dataclasses import asdict
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from hydra.utils import get_class, instantiate
from omegaconf import OmegaConf

from lightning_coll import CollStrategy, callbacks, conf
from lightning_coll.cli.run import Settings
from lightning_coll.conf.schemas import SCHEMAS
from lightning_coll.strategy.lightning_versions import without_unknown_defaults

FOLDER = Path(conf.__file__).parent


def composed(*overrides):
    with initialize_config_module("lightning_coll.conf", version_base="1.3"):
        return compose("config", list(overrides))


def defaults_of(cls):
    """Each argument's default, with those that the class passes on to its bases."""
    found = {}
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
        found |= {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        # The strategy's further keywords go to torch's wrapper, not to its bases.
        if base is CollStrategy or not any(p.kind == p.VAR_KEYWORD for p in parameters):
            break
    return {name: list(value) if isinstance(value, tuple) else value for name, value in found.items()}


def choices(group):
    return sorted(path.stem for path in (FOLDER / group).glob("*.yaml"))


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema_has_the_constructors_arguments_and_defaults(name):
    schema = OmegaConf.to_container(OmegaConf.create(asdict(SCHEMAS[name]())), resolve=True)
    target = get_class(schema.pop("_target_"))
    schema, expected = without_unknown_defaults(target, schema), defaults_of(target)
    del schema["_convert_"]
    if name == "coll_trainer":
        del expected["strategy"], expected["callbacks"]
    assert schema == expected


def test_every_callback_has_a_schema_and_is_a_default():
    config = composed("callbacks.checkpoint.dirpath=.")
    built = {type(instantiate(node)) for node in config.callbacks.values()}
    assert built == {type(callback) for callback in callbacks.default_callbacks()}
    public = {name for name in callbacks.__all__ if name[0].isupper()}
    assert public <= {schema._target_.rpartition(".")[2] for schema in SCHEMAS.values()}


@pytest.mark.parametrize(("group", "choice"), [(group, name) for group in ("model", "data") for name in choices(group)])
def test_recipe_config_lists_the_constructors_arguments(group, choice):
    node = OmegaConf.to_container(OmegaConf.load(FOLDER / group / f"{choice}.yaml"), resolve=True)
    cls = get_class(node.pop("_target_"))
    assert node == defaults_of(cls)


def test_top_level_keys_are_those_that_the_app_reads():
    assert set(composed("lightning_package=pytorch_lightning")) == set(inspect.signature(Settings).parameters)


@pytest.mark.parametrize("choice", choices("strategy"))
def test_strategy_choice_does_what_its_name_says(choice):
    options = instantiate(composed(f"strategy={choice}").strategy).options
    assert choice in (options.grad_sync, options.deterministic)


def test_strategy_options_are_taken_as_people_type_them():
    typed = ["compression=BF16", "hang_timeout_s=off", "seed=1e3", "bucket_mb='25'", "exact_eval=no", "pin_cpus=off"]
    typed += ["deterministic=Warn", "groups={odd:[1,3]}"]
    options = instantiate(composed(*(f"strategy.{each}" for each in typed)).strategy).options
    assert (options.compression, options.hang_timeout_s, options.seed, options.bucket_mb) == ("bf16", None, 1000, 25)
    assert (options.exact_eval, options.pin_cpus, options.deterministic) == (False, False, "warn")
    assert options.groups == {"odd": [1, 3]}
