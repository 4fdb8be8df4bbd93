"""``lightning-coll-verify``: ``lightning_coll.verify`` for the config that ``lightning-coll`` would train."""

import sys

from lightning_coll.cli import mistakes
from lightning_coll.cli.train import compose_and_call
from lightning_coll.errors import ConfigError

_HELP = """\
lightning-coll-verify [GROUP=CHOICE ...] [KEY=VALUE ...] [--config-name FILE] [--config-dir FOLDER]

Trains the config's model for a few steps in several ways, and checks its gradients, replicas, resume and data, and
with strategy=invariant that the world size changes no bit. It takes the arguments of lightning-coll: see its --help.
trainer.devices is the number of ranks, by default 2. The exit code is 1 if a check fails, and 2 for a mistake.
"""


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        return print(_HELP, end="")
    with mistakes.reported(wants_tracebacks=False):
        if {"-m", "--multirun"} & set(sys.argv):
            raise ConfigError("lightning-coll-verify checks one config. Remove --multirun, and run it for each.")
    compose_and_call("verify_config", "verify_config", "hydra.mode=RUN", "hydra.run.dir=.", "hydra.output_subdir=null")


if __name__ == "__main__":
    main()
