"""The benchmark's clock, memory gauge and link, each tried on a load whose size is known."""

import os
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from benchmarks.compare.jobs import Job
from benchmarks.compare.launching import seconds
from benchmarks.compare.link import Link, Unavailable, shaped_link
from benchmarks.compare.pacer import Pacer, Save, Steps

MIB = 2**20


def known_steps(pipe):
    """A step's loss is the time at its end. Rank 1 is slow, and step 2 briefly holds 200 MiB."""
    pacer = Pacer(pipe, "cpu")
    pacer.start(save=lambda: time.sleep(0.2), drain=lambda: None)
    for step in range(1, 100):
        time.sleep(0.05 * int(os.environ["RANK"]))
        torch.ones(200 * MIB * (step == 2), dtype=torch.uint8)
        pacer.step_done(torch.tensor(time.monotonic(), dtype=torch.float64))


def test_a_reading_covers_exactly_the_steps_that_were_asked_for():
    with Job(known_steps, 2) as job:
        job.answers()
        large, later, saved = job.ask(Steps(1)), job.ask(Steps(3, lead_in=2)), job.ask(Save())
    for reading in later:
        assert [reading.start <= end <= reading.end for end in reading.losses] == [False, False, True, True, True]
    assert seconds(later) >= 3 * 0.05
    assert seconds(saved) >= 0.2
    assert all(190 * MIB < reading.peak_bytes - reading.baseline_bytes < 250 * MIB for reading in large)
    assert all(reading.peak_bytes - reading.baseline_bytes < 50 * MIB for reading in later)


def echo_two_mib(pipe):
    """Rank 1 answers with the seconds that 2 MiB took to reach rank 0 and come back."""
    address, payload = (Link.addresses[0], 5000), bytes(2 * MIB)
    if os.environ["RANK"] == "0":
        server = socket.create_server(address)
        pipe.send(None)
        peer, _ = server.accept()
        peer.sendall(peer.makefile("rb").read(len(payload)))
        pipe.send(None)
    else:
        pipe.send(None)
        pipe.recv()
        started, peer = time.monotonic(), socket.create_connection(address)
        peer.sendall(payload)
        assert peer.makefile("rb").read(len(payload)) == payload
        pipe.send(time.monotonic() - started)
    time.sleep(600)


def test_the_link_holds_its_rate_both_ways_and_is_removed():
    with ExitStack() as stack:
        try:
            link = stack.enter_context(shaped_link("16mbit"))
        except Unavailable as reason:
            pytest.skip(str(reason))
        job = stack.enter_context(Job(echo_two_mib, 2, link=link))
        job.answers()
        _, elapsed = job.ask("go")
    assert elapsed >= 2 * MIB * 8 / 16e6  # each way, the burst lets the first MiB pass at once
    assert not any(Path("/run/netns", name).exists() for name in link.namespaces)


def test_a_link_that_cannot_be_finished_leaves_nothing():
    before = set(Path("/run/netns").glob("coll-bench-*"))
    with pytest.raises(Unavailable, match="said"), shaped_link("quick"):
        pass
    assert set(Path("/run/netns").glob("coll-bench-*")) <= before
