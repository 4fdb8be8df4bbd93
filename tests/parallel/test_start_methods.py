"""Under spawn and fork the strategy is pickled or copied, and the weights come back to the parent."""

import sys
from pathlib import Path

import pytest
import torch

from tests.harness import run_command
from tests.parallel.models import Net, assert_close, plain_loop, weights

SCRIPT = """
import sys
import lightning.pytorch as pl, torch
from lightning_coll import CollStrategy
from lightning_coll.callbacks import default_callbacks
from tests.parallel.models import Net, own_batches

class Own(Net):
    def train_dataloader(self):
        return own_batches(6)
    test_dataloader = train_dataloader
    def test_step(self, batch, _):
        self.log("loss", self.loss(batch), sync_dist=True)

if __name__ == "__main__":
    module = Own()
    def trainer(mode):
        strategy = CollStrategy(grad_sync=mode, start_method=sys.argv[1])
        return pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, logger=False,
                          use_distributed_sampler=False, callbacks=default_callbacks())
    trainer("reduce_scatter").fit(module)
    if sys.argv[1] == "fork":
        second = trainer("all_reduce")
        second.test(module)
        second.fit(module)
    torch.save(module.state_dict(), "weights.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("method", "fits"), [("spawn", 1), ("fork", 2)])
def test_start_method(method, fits):
    Path("script.py").write_text(SCRIPT)
    result = run_command([sys.executable, "script.py", method], env={"PYTHONPATH": str(Path(__file__).parents[2])})
    assert result.returncode == 0, result.stdout
    module = Net()
    for _ in range(fits):
        plain_loop(module, 2)
    assert_close(dict(torch.load("weights.pt")), weights(module))
