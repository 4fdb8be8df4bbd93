"""``lightning-coll-doctor``: start it as you would start training, to learn whether the ranks work together."""

import argparse
import json
import math
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import torch

from lightning_coll import collectives, ranks
from lightning_coll.cli import doctor_checks, doctor_speed, doctor_text
from lightning_coll.comm.interfaces import gloo_interface
from lightning_coll.engines.watchdog.settings import differences
from lightning_coll.errors import ConfigError
from lightning_coll.process.affinity import allowed_cpus, format_cpus
from lightning_coll.process.devices import describe
from lightning_coll.process.fingerprint import installed_version

_SIZES = ["1K", "32K", "1M", "32M"]
_GPU_SIZES = [*_SIZES, "256M"]  # a fast link is not yet saturated below that
# Those that steer communication or numerics. A launcher's own variables differ by design, and fill the rank table.
_PREFIXES = (
    *("MASTER_", "NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "GLOO_", "HCCL_", "FI_", "UCX_", "OMP_", "MKL_"),
    *("CUBLAS_", "CUDA_DEVICE_", "CUDA_LAUNCH_", "NVIDIA_TF32_", "PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Examine the job, print rank 0's report, and return the exit status: 1 if anything failed."""
    options = _parser().parse_args(arguments)
    report: dict[str, Any] = {}
    with _report_stream() as out:
        try:
            with collectives.init(options.backend, timeout_s=options.timeout):
                _examine(report, options)
                # Inside the block: a launcher ends all ranks once one has failed, so none may leave before this.
                _print(report, options.json, out)
        except (RuntimeError, OSError, ValueError) as error:
            print(f"lightning-coll-doctor failed on {collectives.get_processor_name()}: {error}", file=sys.stderr)
            if "ok" not in report:  # otherwise it is out already
                _print(report | {"error": str(error), "ok": False}, options.json, out)
            return 1
    return 0 if report["ok"] else 1


def _examine(report: dict[str, Any], options: argparse.Namespace) -> None:
    """Fill ``report`` step by step, so that an error leaves what was learnt before it."""
    info = ranks.dist_info()
    report.update(launcher=info.launcher, backend=info.backend, world_size=info.world_size)
    everyone = report["ranks"] = collectives.all_gather_object(_own_facts())
    report["differences"] = {
        name: [{"value": value, "ranks": members} for value, members in holders.items()]
        for section in ("versions", "variables")
        for name, holders in sorted(differences({facts["rank"]: facts[section] for facts in everyone}).items())
    }
    report["checks"] = doctor_checks.run()
    if info.world_size > 1 and not options.no_speed:
        sizes = options.sizes or [_size(text) for text in (_SIZES if info.device.type == "cpu" else _GPU_SIZES)]
        report["speed"] = doctor_speed.measure(sizes, options.iterations)
        report["control_us"] = doctor_speed.control_latency(options.iterations)
    report["ok"] = not any(check["failures"] for check in report["checks"])


def _own_facts() -> dict[str, Any]:
    device = ranks.get_device()
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    packages = ("lightning", "pytorch-lightning", "lightning-coll", "numpy")
    versions |= {name: installed_version(name) or "not installed" for name in packages}
    if device.type == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        versions |= {"nccl": ".".join(map(str, torch.cuda.nccl.version())), "gpu": torch.cuda.get_device_name(device)}
    relevant = sorted(name for name in os.environ if name.startswith(_PREFIXES))
    return {
        "rank": ranks.get_global_rank(),
        "host": collectives.get_processor_name(),
        "local_rank": ranks.get_local_rank(),
        "ranks_on_host": collectives.groups.host.size,
        "pid": os.getpid(),
        "device": describe(device),
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "gloo_interface": gloo_interface(),
        "cpus": format_cpus(allowed_cpus()),
        "threads": torch.get_num_threads(),
        "versions": versions,
        "variables": {name: os.environ[name] for name in relevant},
    }


def _print(report: dict[str, Any], as_json: bool, out: TextIO) -> None:
    with suppress(ConfigError):  # a process that cannot tell its rank reports too
        if not ranks.rank0():
            return
    print(json.dumps(report, indent=2) if as_json else doctor_text.render(report), file=out, flush=True)


@contextmanager
def _report_stream() -> Iterator[TextIO]:
    """Keep stdout for the report alone. NCCL and gloo write their own messages to it, which would spoil the JSON."""
    sys.stdout.flush()
    with open(os.dup(1), "w") as out:
        os.dup2(2, 1)
        try:
            yield out
        finally:
            sys.stdout.flush()
            os.dup2(out.fileno(), 1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-coll-doctor",
        description="Compare the ranks' settings, check each collective, and measure latency and bandwidth.",
        epilog="Start it with your launcher, as in: torchrun --nproc-per-node=2 --no-python lightning-coll-doctor",
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--backend", help="nccl or gloo (default: nccl if there is a GPU)")
    add("--sizes", nargs="+", type=_size, metavar="BYTES", help=f"(default: {' '.join(_SIZES)}, and 256M on GPUs)")
    add("--iterations", type=_count, default=20, metavar="N", help="timed calls per size (default: 20)")
    add("--no-speed", action="store_true", help="skip the measurements")
    add(
        "--timeout", type=_seconds, default=120.0, metavar="S", help="limit on each wait for other ranks (default: 120)"
    )
    return parser


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)", text.upper())
    if match is None or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K, 8M or 1G")
    return int(match[1]) * 1024 ** ["", "K", "M", "G"].index(match[2])


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least 1")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


if __name__ == "__main__":
    sys.exit(main())
