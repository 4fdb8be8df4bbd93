import lightning.pytorch as pl
import pytest
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_coll.strategy.lightning_names import determinism_arguments, given_ckpt_path


class Curious(SingleDeviceStrategy):
    def _configure_launcher(self):
        self.found = determinism_arguments()


@pytest.mark.parametrize("given", [(None, None), (False, None), (None, False)])
def test_the_trainers_arguments_are_seen_while_it_is_built(given):
    trainer = pl.Trainer(strategy=Curious(), accelerator="cpu", deterministic=given[0], benchmark=given[1])
    assert trainer.strategy.found == given
    assert determinism_arguments() == (None, None)


@pytest.mark.filterwarnings("ignore:.*no last checkpoint")
@pytest.mark.parametrize("given", [None, "last"])
def test_the_ckpt_path_is_seen_as_it_was_given(given):
    class Asking(BoringModel):
        def setup(self, stage):
            self.found = given_ckpt_path()

    module = Asking()
    pl.Trainer(accelerator="cpu", max_steps=1, barebones=True).fit(module, ckpt_path=given)
    assert module.found == given
