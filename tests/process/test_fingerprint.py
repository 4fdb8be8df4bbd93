import os
import re

import pytest
import torch

from lightning_coll.process.fingerprint import take_fingerprint
from tests.harness import make_trainer, run_ranks
from tests.process.models import Tiny, succeeded

INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": 2}


def save(path, strategy):
    module = Tiny(lambda module: torch.get_num_threads())
    trainer = make_trainer(strategy, max_steps=1)
    trainer.fit(module)
    trainer.save_checkpoint(path)
    return module.seen[0]


def stored(path):
    return torch.load(path, weights_only=True)["lightning_coll"]["fingerprint"]


def test_invariance_pins_the_thread_count_and_stores_it():
    def run():
        torch.set_num_threads(3)  # as a launcher would, from the number of ranks
        cases = {"default": INVARIANT, "chosen": {**INVARIANT, "num_threads": 2}, "free": {}}
        return [save(name, strategy) for name, strategy in cases.items()], torch.get_num_threads()

    assert run_ranks(run, 2) == [([1, 2, 3], 3)] * 2
    assert [stored(name)["threads"] for name in ("default", "chosen", "free")] == ["1", "2", "3"]
    assert stored("default")["torch"] == torch.__version__


def test_a_resume_that_differs_says_what_changed(backend):
    def resume():
        for case, path, strategy, options in [
            ("another world size", "same", INVARIANT, {}),
            ("threads", "same", {**INVARIANT, "num_threads": 2}, {}),
            ("precision", "same", INVARIANT, {"precision": "bf16-mixed"}),
            ("version", "older", INVARIANT, {}),
            ("no fingerprint", "bare", INVARIANT, {}),
            ("no promise", "free", {"num_threads": 2}, {}),
        ]:
            print(f"CASE {case}:")
            make_trainer(strategy, max_steps=2, **options).fit(Tiny(), ckpt_path=path)

    run_ranks(save, 1, "same", INVARIANT, backend=backend)
    run_ranks(save, 1, "free", {}, backend=backend)
    checkpoint = torch.load("same", weights_only=True)
    checkpoint["lightning_coll"]["fingerprint"] |= {"torch": "2.0.0", "known to a later version": "x"}
    torch.save(checkpoint, "older")
    del checkpoint["lightning_coll"]["fingerprint"]
    torch.save(checkpoint, "bare")
    first, second = succeeded(resume, 2, backend=backend)
    cases = dict(part.split(":", 1) for part in first.split("CASE ")[1:])
    pattern = r"(WARNING: )?The checkpoint was made with another set-up.* Changed: (.*)\."
    assert {case: re.findall(pattern, text) for case, text in cases.items()} == {
        "another world size": [],
        "threads": [("WARNING: ", "threads: 1 -> 2")],
        "precision": [("WARNING: ", "precision: 32-true -> bf16-mixed")],
        "version": [("WARNING: ", f"torch: 2.0.0 -> {torch.__version__}")],
        "no fingerprint": [],
        "no promise": [("", "threads: 1 -> 2")],
    }
    assert "another set-up" not in second


def test_invariant_ranks_that_differ_are_named():
    def run():
        if os.environ["RANK"] == "1":
            torch.set_float32_matmul_precision("medium")
        make_trainer(INVARIANT, max_steps=1).fit(Tiny())

    assert "Rank 0 -> rank 1: float32 matmul: ieee -> bf16." in succeeded(run, 2)[0]


@pytest.mark.parametrize("setter", ["old", "new"])
def test_the_gpu_part_reads_tf32_whichever_way_it_was_set(setter):
    def run():
        properties = type("Properties", (), {"name": "H100", "multi_processor_count": 132})
        torch.cuda.get_device_properties = lambda device: properties
        torch.backends.cudnn.version = lambda: 91000
        before = take_fingerprint(torch.device("cuda", 0))
        if setter == "old":
            torch.backends.cuda.matmul.allow_tf32 = True
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        return before, take_fingerprint(torch.device("cuda", 1))

    ((before, after),) = run_ranks(run, 1)
    assert before["GPU"] == "H100 (132 SMs)" and before["float32 matmul"] == "ieee"
    assert after == {**before, "float32 matmul": "tf32"}


def test_a_cudnn_that_torch_refuses_does_not_stop_a_model_that_needs_none(monkeypatch):
    def refuse():
        raise RuntimeError("cuDNN version incompatibility")

    properties = type("Properties", (), {"name": "V100", "multi_processor_count": 80})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.backends.cudnn, "version", refuse)
    assert take_fingerprint(torch.device("cuda", 0))["cuDNN"] == "unusable"
