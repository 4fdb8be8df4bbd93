"""Two network namespaces, joined by a veth pair and by nothing else, stand in for two hosts."""

import ctypes
import os
import shutil
import socket
import subprocess
import uuid

import pytest
import torch

from lightning_coll import collectives, ranks
from lightning_coll.collectives import groups
from lightning_coll.comm.interfaces import gloo_interface
from tests.collectives.helpers import Probe, place, set_launch_variables
from tests.harness import make_trainer, run_ranks

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=60)


@pytest.fixture(scope="module")
def hosts():
    if shutil.which("ip") is None:
        pytest.skip("needs the ip command (iproute2)")
    names = [f"coll-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot create network namespaces: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, timeout=60)


def move_to(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    del os.environ["GLOO_SOCKET_IFNAME"]  # the package must find the interface itself


def test_two_ranks_on_each_host_train_together(hosts):
    def train():
        rank = int(os.environ["RANK"])
        node, local_rank = divmod(rank, 2)
        move_to(hosts[node])
        variables = {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": node}
        set_launch_variables(**variables, TORCHELASTIC_RUN_ID="x", MASTER_ADDR=ADDRESSES[0], MASTER_PORT=29500)
        make_trainer(max_steps=1).fit(model := Probe())
        return model.observed, model.weight.item(), groups.host.ranks, groups.leaders.ranks

    expected = [((rank, rank % 2, 4), -2.5, (0, 1) if rank < 2 else (2, 3), (0, 2)) for rank in range(4)]
    assert run_ranks(train, 4) == expected


def test_host_groups_follow_the_network_and_not_the_order_of_ranks(hosts):
    """Ranks alternate between the hosts, and rank 0's host knows the meeting point as loopback only."""

    def reduce_in_two_levels():
        rank = int(os.environ["RANK"])
        move_to(hosts[rank % 2])
        meeting = {"MASTER_ADDR": ADDRESSES[0] if rank % 2 else "127.0.0.1", "MASTER_PORT": 29501}
        set_launch_variables(RANK=rank, WORLD_SIZE=3, LOCAL_RANK=rank // 2, **meeting)
        with collectives.init("gloo", timeout_s=120):
            total = collectives.all_reduce(torch.tensor(10**rank), group="host")
            on_host = total.item()
            if ranks.local_rank0():
                collectives.all_reduce(total, group="leaders")
            return place(), on_host, collectives.broadcast(total, group="host").item()

    assert run_ranks(reduce_in_two_levels, 3) == [((0, 0, 3), 101, 111), ((1, 0, 3), 10, 111), ((2, 1, 3), 101, 111)]


def test_the_interface_of_the_hosts_name_is_the_one_reported(hosts):
    def report():
        move_to(hosts[0])
        found = []
        for name in (ADDRESSES[0], ADDRESSES[1]):  # the second cannot be bound here
            socket.gethostname = name.__str__
            found.append(gloo_interface())
        return found

    assert run_ranks(report, 1) == [["wire", "lo"]]
