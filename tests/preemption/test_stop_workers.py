"""Loader workers outlive a signal to the whole job, however they were started, and still end when they should."""

import multiprocessing
import os
import signal
import time

import pytest
from torch.utils.data import DataLoader

from lightning_coll.engines.preemption.signals import StopSignals, stop_signals
from tests.cli.commands import is_running
from tests.harness import run_ranks

METHODS = ["fork", *(pytest.param(name, marks=pytest.mark.slow) for name in ("spawn", "forkserver"))]


def catching():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ignore = lambda *_: None  # noqa: E731
    return StopSignals(stop_signals(None), flag=ignore, notice=ignore, before_exit=ignore)


def signalled(method):
    context = multiprocessing.get_context(method)
    outer, signals = catching(), catching()  # as for a Trainer that runs in a hook of another
    batches = iter(DataLoader(range(12), num_workers=1, multiprocessing_context=context, persistent_workers=True))
    os.killpg(0, signal.SIGTERM)  # the worker is still starting; this rank leads a group of its own
    seen = [int(next(batches))]
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        os.killpg(0, number)
    seen += map(int, batches)

    other = context.Process(target=time.sleep, args=[60])
    other.start()
    other.terminate()
    other.join()
    signals.close()
    outer.close()
    (worker,) = multiprocessing.active_children()
    was_alive = worker.is_alive()
    worker._popen.terminate()  # as multiprocessing does at exit
    worker.join()
    return seen, was_alive, worker.exitcode, other.exitcode


@pytest.mark.parametrize("method", METHODS)
def test_workers_ignore_stop_signals_but_not_their_rank_and_other_children_are_as_ever(method):
    assert run_ranks(signalled, 1, method) == [(list(range(12)), True, 0, -signal.SIGTERM)]


def orphaning(method):
    reader, writer = os.pipe()
    if (rank := os.fork()) == 0:
        catching()
        batches = iter(DataLoader(range(12), num_workers=1, multiprocessing_context=method))
        next(batches)
        os.write(writer, b"%d" % multiprocessing.active_children()[0].pid)
        os._exit(0)
    worker = int(os.read(reader, 16))
    os.waitpid(rank, 0)
    while is_running(worker):
        time.sleep(0.01)


@pytest.mark.parametrize("method", METHODS[::2])
def test_workers_end_with_a_rank_that_dies(method):
    run_ranks(orphaning, 1, method)
