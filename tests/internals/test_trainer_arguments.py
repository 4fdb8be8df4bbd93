import lightning.pytorch as pl
import pytest
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_coll.strategy.internals.trainer_arguments import determinism_arguments


class Curious(SingleDeviceStrategy):
    def _configure_launcher(self):
        self.found = determinism_arguments()


@pytest.mark.parametrize("given", [(None, None), (False, None), (None, False)])
def test_the_trainers_arguments_are_seen_while_it_is_built(given):
    trainer = pl.Trainer(strategy=Curious(), accelerator="cpu", deterministic=given[0], benchmark=given[1])
    assert trainer.strategy.found == given
    assert determinism_arguments() == (None, None)
