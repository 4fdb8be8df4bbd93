"""Which line of a stack is the user's."""

import sysconfig

import pytest

import lightning_coll
from lightning_coll.process.call_site import user_line, user_line_among

SITE = "/env/lib/python3/site-packages"


def line_seen_through(*paths):
    """The user line of a stack with one frame per path, innermost first."""
    frames = []
    call = lambda: None  # noqa: E731
    for path in paths:
        scope = {"inner": call, "frames": frames}
        exec(compile("import sys\ndef f(): inner(); frames.append(sys._getframe())", path, "exec"), scope)
        call = scope["f"]
    call()
    return user_line_among((frame, 2) for frame in frames)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([f"{SITE}/torch/nn/module.py", lightning_coll.__file__, "/home/model.py", "/home/train.py"], "model.py:2"),
        ([f"{sysconfig.get_path('stdlib')}/queue.py", "<frozen runpy>", "/home/torch/data.py"], "data.py:2"),
        ([f"{SITE}/numpy/core.py", "/home/model.py"], "model.py:2"),
        ([f"{SITE}/lightning/loop.py", f"{SITE}/my_project/model.py", f"{SITE}/my_project/cli.py"], "model.py:2"),
        ([f"{SITE}/lightning/loop.py"], None),
    ],
)
def test_the_innermost_line_that_is_no_librarys(paths, expected):
    assert line_seen_through(*paths) == expected


def test_the_default_is_the_callers_line():
    line = test_the_default_is_the_callers_line.__code__.co_firstlineno + 2
    assert user_line() == f"test_call_site.py:{line}"
