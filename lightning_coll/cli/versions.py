"""What the command does differently on some releases of Python."""

import argparse
from functools import cache
from typing import Any


@cache
def allow_lazy_help() -> None:
    """From Python 3.14, argparse refuses a help text that is no string, and Hydra 1.3 gives it one."""
    parser: Any = argparse.ArgumentParser
    if check := getattr(parser, "_check_help", None):
        parser._check_help = lambda self, action: check(self, action) if isinstance(action.help, str) else None
