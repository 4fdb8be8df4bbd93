"""A rank that is cut off: it reaches the store through a relay, which stops forwarding."""

import contextlib
import os
import socket
import threading
import time
from pathlib import Path

from tests.watchdog.drill import STRIKE, Ending, fit, strike


def relay(port, connected):
    listener = socket.create_server(("127.0.0.1", 0))

    def forward(source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and connected.wait():
                sink.sendall(data)

    def serve():
        while True:
            near, far = listener.accept()[0], None
            while far is None:
                with contextlib.suppress(ConnectionRefusedError):  # until rank 0 listens
                    far = socket.create_connection(("127.0.0.1", port))
                time.sleep(0.01)
            for ends in ((near, far), (far, near)):
                threading.Thread(target=forward, args=ends, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return listener.getsockname()[1]


def test_both_sides_of_a_cut_report_and_end():
    connected = threading.Event()
    connected.set()

    def cut(module):
        strike(module, 2, connected.clear)
        time.sleep(1e6 * (module.global_rank == 2))

    def run():
        if os.environ["RANK"] == "2":
            os.environ["MASTER_PORT"] = str(relay(int(os.environ["MASTER_PORT"]), connected))
        fit(cut, {"hang_timeout_s": 3}, apart=True)

    ending = Ending(3, run)
    assert ending.codes == [1, 1, 1]
    (file,) = Path().glob("watchdog-*-failure.txt")
    assert f"Rank 2 is silent, last seen in user code at {STRIKE}." in ending.outputs[0]
    assert "Rank 2 stops" in ending.outputs[2]
    assert "Rank 2 is silent" in file.read_text()
