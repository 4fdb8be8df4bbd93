import contextlib
import io
import json
import logging
import os
import re
import socket
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

from lightning_coll import ConfigError, get_logger
from lightning_coll.callbacks import RankLogging
from lightning_coll.callbacks.reporting import log_table
from lightning_coll.process.logs import router
from tests.harness import launch, make_trainer, run_command, run_ranks
from tests.process.models import Tiny, succeeded

HOST = socket.gethostname()


def speak(module):
    rank = module.global_rank
    get_logger("app").debug("debug of %d", rank)
    get_logger("app").info("info of %d", rank)
    get_logger("lightning_coll.part").info("notice of %d", rank)
    get_logger("app").warning("warning of %d", rank)
    logging.getLogger("other.library").error("error of %d", rank)
    warnings.warn(f"caution of {rank}", stacklevel=1)


def as_a_script(root_handlers=False):
    """Drop pytest's handlers and warning filter; optionally configure the root logger as Hydra does."""
    logging.getLogger().handlers = []
    warnings.resetwarnings()
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):  # as Lightning sets them up on import
        logging.getLogger(name).handlers = [logging.StreamHandler()]
        logging.getLogger(name).propagate = False
    if root_handlers:
        handlers = [logging.StreamHandler(sys.stdout), logging.FileHandler(f"job{os.environ['RANK']}.txt")]
        logging.basicConfig(level=logging.INFO, format="ROOT %(message)s", handlers=handlers)


def said(text):
    """The test's own messages in a log, with repeats."""
    return re.findall(r"(?:debug|info|notice|warning|error|caution) of \d", text)


@pytest.mark.parametrize("root_handlers", [False, True])
def test_without_the_callback_a_notice_shows_once(root_handlers):
    def run():
        as_a_script(root_handlers)
        get_logger("app").info("before the launch")
        make_trainer(max_steps=1).fit(Tiny(speak))

    first, second = succeeded(run, 2)
    assert [first.count(text) for text in ("before the launch", "info of 0", "notice of 0", "warning of 0")] == [1] * 4
    assert [second.count(text) for text in ("before the launch", "info of 1", "notice of 1")] == [0] * 3
    assert second.count("warning of 1") == second.count(f"[rank 1 {HOST}] WARNING: warning of 1") == 1
    if root_handlers:  # the application's format and files are kept
        assert "ROOT notice of 0" in first
        assert "ROOT notice of 1" in Path("job1.txt").read_text()


@pytest.mark.parametrize("root_handlers", [False, True])
def test_each_rank_has_a_file_and_the_console_has_no_doubles(root_handlers):
    def run():
        as_a_script(root_handlers)
        get_logger("app").info("before the launch")
        make_trainer(max_steps=1, callbacks=[RankLogging()], logger=CSVLogger("logs")).fit(Tiny(speak))

    outputs = succeeded(run, 3)
    folder = Path("logs/lightning_logs/version_0")
    for rank, output in enumerate(outputs):
        everything = [f"{kind} of {rank}" for kind in ("info", "notice", "warning", "error", "caution")]
        text = (folder / f"rank{rank}.log").read_text()
        assert said(text) == everything
        assert "before the launch" in text
        assert said(output) == (everything[2:] if rank else everything)
        assert f"[rank {rank} {HOST}] ERROR: error of {rank}" in output
        assert "ROOT info" not in output and "not empty" not in output
    assert outputs[0].count("`max_steps=1` reached") == 1  # Lightning's own logger has a console handler too
    assert "`max_steps=1` reached" in (folder / "rank0.log").read_text()
    rows = re.findall(rf"^  (\d) +{re.escape(HOST)} +\d+ +cpu +[\d,-]+ \(not pinned\) +1 +gloo$", outputs[0], re.M)
    assert rows == ["0", "1", "2"]
    assert "backend" not in outputs[1]


def test_json_lines_chosen_ranks_and_level():
    def run():
        as_a_script()
        callback = RankLogging(format="JSON", console_ranks=[1], level="debug", dirpath="a folder")
        make_trainer(max_steps=1, callbacks=[callback]).fit(Tiny(speak))

    first, second = succeeded(run, 2)
    assert said(first) == ["warning of 0", "error of 0", "caution of 0"]
    shown = [json.loads(line) for line in second.splitlines() if line.startswith("{")]
    stored = [json.loads(line) for line in Path("a folder/rank1.log").read_text().splitlines()]
    for records in (shown, stored):
        (record,) = (record for record in records if record["message"] == "debug of 1")
        assert (record["rank"], record["host"], record["level"], record["logger"]) == (1, HOST, "DEBUG", "app")


def test_levels_that_the_application_chose_are_kept():
    def step(module):
        for name in ("lightning_coll.part", "late"):
            get_logger(name).debug("debug of 0 in %s", name)

    def run():
        as_a_script()
        logging.getLogger("lightning_coll").setLevel(logging.WARNING)
        make_trainer(max_steps=1, callbacks=[RankLogging(level="DEBUG")]).fit(Tiny(step))
        get_logger("late").debug("debug of 0 afterwards")
        get_logger("late").info("info of 0 afterwards")

    assert re.findall(r".* of 0 .*", succeeded(run, 1)[0]) == [
        f"[rank 0 {HOST}] DEBUG: debug of 0 in late",
        "info of 0 afterwards",
    ]


@pytest.mark.parametrize(("level", "expected"), [("INFO", ["debug of 1", "debug of 2"]), ("WARNING", [])])
def test_debug_lines_that_were_asked_for_are_kept(level, expected):
    def step(module):
        torch._logging.getArtifactLogger("torch._dynamo.guards", "recompiles").debug("debug of 1")
        get_logger("app.part").debug("debug of 2")
        logging.getLogger("has.its.own.file").debug("debug of 3")

    def run():
        as_a_script()
        torch._logging.set_logs(recompiles=True)  # as TORCH_LOGS=recompiles
        get_logger("app").setLevel(logging.DEBUG)
        logging.getLogger("has.its.own.file").setLevel(logging.DEBUG)
        make_trainer(max_steps=1, callbacks=[RankLogging(level=level)]).fit(Tiny(step))

    assert said(succeeded(run, 1)[0]) == said(Path("rank0.log").read_text()) == expected


def test_two_of_the_callback_are_refused():
    def run():
        trainer = make_trainer(max_steps=1, callbacks=[RankLogging(), RankLogging(format="json")])
        with pytest.raises(ConfigError, match="more than one RankLogging"):
            trainer.fit(Tiny())

    run_ranks(run, 1)


def test_a_console_handler_added_during_the_run_causes_no_doubles():
    def step(module):
        logging.getLogger("late").addHandler(logging.StreamHandler())
        logging.getLogger("late").warning("warning of 0")

    def run():
        as_a_script()
        make_trainer(max_steps=1, callbacks=[RankLogging()]).fit(Tiny(step))

    assert said(succeeded(run, 1)[0]) == said(Path("rank0.log").read_text()) == ["warning of 0"]


def test_all_ranks_may_speak_and_are_then_all_tagged():
    def run():
        as_a_script()
        make_trainer(max_steps=1, callbacks=[RankLogging(console_ranks="all")]).fit(Tiny(speak))

    for rank, output in enumerate(succeeded(run, 2)):
        assert f"[rank {rank} {HOST}] info of {rank}\n" in output


def test_runs_append_and_leave_logging_as_it_was():
    def state():
        loggers = [logging.getLogger(name) for name in ("", "app", "lightning.pytorch", "lightning_coll")]
        return [(logger.level, list(logger.handlers)) for logger in loggers], warnings.showwarning

    def run():
        as_a_script()
        get_logger("app")
        before = state()
        trainer = make_trainer(max_steps=1, limit_test_batches=1, callbacks=[RankLogging(level="DEBUG")])
        failing = make_trainer(max_steps=1, callbacks=[RankLogging()])
        trainer.fit(Tiny(speak))
        trainer.test(Tiny(speak), verbose=False)
        assert state() == before
        with pytest.raises(ZeroDivisionError):
            failing.fit(Tiny(lambda module: 1 / 0))
        assert state() == before
        get_logger("app").info("afterwards")

    (output,) = succeeded(run, 1)
    text = Path("rank0.log").read_text()
    assert text.count("info of 0") == 2 and text.count("Ranks, with") == 2  # one table for each Trainer
    assert "afterwards" in output and "afterwards" not in text


def test_stock_ddp_shares_one_folder_too():
    def run():
        logger = CSVLogger(f"seen by {os.environ['RANK']}")
        make_trainer(DDPStrategy(), max_steps=1, callbacks=[RankLogging()], logger=logger).fit(Tiny(speak))

    run_ranks(run, 2)
    assert "info of 1" in Path("seen by 0/lightning_logs/version_0/rank1.log").read_text()


def test_an_unwritable_folder_costs_only_the_file():
    Path("taken").write_text("")
    (output,) = succeeded(lambda: make_trainer(max_steps=1, callbacks=[RankLogging(dirpath="taken")]).fit(Tiny()), 1)
    assert "This rank has no log file" in output


def test_run_folder_is_rank_zeros_and_needs_no_peer(tmp_path):
    def from_a_thread_of_rank_one(module):
        found = []
        if module.global_rank == 1:
            thread = threading.Thread(target=lambda: found.append(module.trainer.strategy.process.run_folder()))
            thread.start()
            thread.join()
        return found

    def run():
        rank, folders = os.environ["RANK"], []
        for logger in (CSVLogger(f"logs{rank}", name="run"), False, CSVLogger("memory://bucket")):
            module = Tiny(from_a_thread_of_rank_one)
            make_trainer(max_steps=1, logger=logger, default_root_dir=f"root{rank}").fit(module)
            folders += module.seen[0]
        return folders

    assert run_ranks(run, 2)[1] == [tmp_path / "logs0/run/version_0", tmp_path / "root0", tmp_path / "root0"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def screen(text):
    """What a terminal shows, for carriage returns and erasing."""
    lines, column = [""], 0
    for token in re.findall(r"\x1b\[J|.", text, re.S):
        if token == "\n":
            lines.append("")
        if token in "\r\n":
            column = 0
        elif token == "\x1b[J":
            lines[-1] = lines[-1][:column]
        else:
            lines[-1] = lines[-1][:column] + token + lines[-1][column + 1 :]
            column += 1
    return [line.rstrip() for line in lines]


def test_lines_do_not_mix_with_the_progress_bar():
    class SharedTerminal(Terminal):
        def write(self, text):
            with open("terminal", "a", newline="") as file:
                return file.write(text)

    def in_turn(module):
        for rank in range(2):
            if module.global_rank == rank:
                get_logger("app").warning("short")
            dist.barrier()

    def run():
        as_a_script()
        trainer = make_trainer(max_steps=2, enable_progress_bar=True, callbacks=[RankLogging(), TQDMProgressBar()])
        sys.stdout = sys.stderr = SharedTerminal()
        trainer.fit(Tiny(in_turn))

    run_ranks(run, 2)
    with open("terminal", newline="") as file:
        lines = screen(file.read())
    assert any("Epoch 0" in line for line in lines)
    assert [line for line in lines if "short" in line] == [f"[rank {r} {HOST}] WARNING: short" for r in (0, 1, 0, 1)]


def test_a_large_table_is_whole_in_the_file_only():
    def run():
        as_a_script()
        with router.writing_to(Path("file.log")), contextlib.redirect_stderr(io.StringIO()) as console:
            log_table(get_logger(), "Title", [{"host": f"node{rank}"} for rank in range(1024)])
        return console.getvalue()

    assert run_ranks(run, 1)[0].count("node") == 32
    assert Path("file.log").read_text().count("  node") == 1024


SCRIPT = """
import hydra, torch, lightning.pytorch as pl
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_coll import CollStrategy, get_logger, set_deterministic
from lightning_coll.callbacks import default_callbacks

log = get_logger(__name__)

class Model(BoringModel):
    def on_train_start(self):
        assert torch.backends.cudnn.deterministic  # Lightning itself does not carry this one over
        log.info("info of %d", self.global_rank)
        log.warning("warning of %d", self.global_rank)

@hydra.main(version_base="1.3")
def main(cfg):
    set_deterministic()
    strategy = CollStrategy(start_method="spawn")
    pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=1, callbacks=default_callbacks()).fit(Model())

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_spawned_ranks_write_into_hydras_folder():
    Path("script.py").write_text(SCRIPT)
    result = run_command(["python", "script.py", "hydra.run.dir=job"])
    assert result.returncode == 0, result.stdout
    assert sorted(said(result.stdout)) == ["info of 0", "warning of 0", "warning of 1"]
    for rank in range(2):
        assert said(Path(f"job/rank{rank}.log").read_text()) == [f"info of {rank}", f"warning of {rank}"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "inf"}, "Did you mean 'info'"),
        ({"format": "xml"}, "one of 'text', 'json'"),
        ({"console_ranks": [-1]}, "at least 0"),
        ({"console_ranks": "some"}, "'all'"),
        ({"dirpath": "s3://bucket"}, "local folder"),
        ({"dirpath": 3}, "local folder"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigError, match=f"RankLogging.*{message}"):
        RankLogging(**options)


def test_a_console_rank_outside_the_job():
    (outcome,) = launch(lambda: make_trainer(max_steps=1, callbacks=[RankLogging(console_ranks=1)]).fit(Tiny()), 1)
    assert outcome.code == 1 and "there is no rank 1" in outcome.output
