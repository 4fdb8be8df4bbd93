"""Reading the stack of a thread that is running."""

import gc
import os
import random
import signal
import threading
import time

import pytest
import torch

from lightning_coll.engines.watchdog import processes, stacks
from lightning_coll.engines.watchdog.sampler import HeartbeatSampler, Position
from tests.harness import run_ranks

READERS = {
    "beat": lambda sampler: sampler.sample(0.1).line,
    "report": lambda sampler: stacks.everything(None),
}


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(1e-4)


@pytest.mark.parametrize("reader", READERS)
def test_a_collection_that_lets_the_thread_return_crashes_nothing(reader):
    def run():
        sampler, seen = HeartbeatSampler(0, 0, lambda: Position("step 0", 0, False)), []
        thread = threading.Thread(target=lambda: seen.extend(READERS[reader](sampler) for _ in range(200)))
        # Freeing a tensor gives up the GIL as well.
        gc.callbacks.append(lambda *_: threading.current_thread() is thread and time.sleep(2e-4))
        gc.freeze()
        gc.set_threshold(100)
        thread.start()
        while thread.is_alive():
            descend(random.randrange(400))
        return sum("test_stacks.py" in text for text in seen)

    assert run_ranks(run, 1) == [200]


@pytest.mark.parametrize(("enabled", "threshold"), [(True, 123), (True, 0), (False, 123)])
def test_the_collectors_settings_stay_the_users(enabled, threshold):
    def run():
        (gc.enable if enabled else gc.disable)()
        gc.set_threshold(threshold, 4, 5)
        stacks.everything(None)
        return gc.isenabled(), gc.get_threshold()

    assert run_ranks(run, 1) == [(enabled, (threshold, 4, 5))]


def test_a_function_that_returns_frees_its_locals_while_its_stack_is_held():
    def batches():
        with torch.no_grad():
            yield

    def peek():
        abandoned = batches()
        next(abandoned)
        return stacks.by_thread()

    with torch.enable_grad():
        held = peek()
        assert torch.is_grad_enabled()
    assert held[threading.get_ident()][1][0].f_code is peek.__code__


def test_a_child_that_is_forked_during_the_walk_still_collects():
    def run():
        gc.set_threshold(123)
        with stacks._without_collections():
            if not os.fork():
                os._exit(gc.get_threshold()[0])
        return os.waitstatus_to_exitcode(os.wait()[1])

    assert run_ranks(run, 1) == [123]


def test_asking_for_the_stack_of_a_rank_that_has_left_the_run_does_not_kill_it():
    def run():
        with processes.showing_stack_on_request():
            this = processes.Process.this()
        assert this.shows_stack
        this.show_stack()
        return signal.getsignal(signal.SIGRTMIN + 7)

    assert run_ranks(run, 1) == [signal.SIG_DFL]


def test_a_worker_that_has_just_gone_does_not_keep_the_others_from_showing_their_stacks(tmp_path):
    def run():
        if not (gone := os.fork()):
            os._exit(0)
        os.waitpid(gone, 0)
        os.dup2(os.open(tmp_path / "stderr", os.O_WRONLY | os.O_CREAT), 2)
        processes._workers = lambda: [gone, os.getpid()]
        with processes.showing_stack_on_request():
            processes.show_workers()

    run_ranks(run, 1)
    assert "in show_workers" in (tmp_path / "stderr").read_text()
