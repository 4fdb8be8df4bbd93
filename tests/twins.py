"""``TESTS_PACKAGE=pytorch_lightning pytest ...`` runs the tests on that package, by redirecting their imports."""

import builtins
import importlib
from types import SimpleNamespace

from lightning_coll.process.packages import twin_name


def redirect_test_imports():
    """The product's own imports are left alone, so one that the twins miss still shows."""
    stock = builtins.__import__

    def redirected(name, globals=None, locals=None, fromlist=(), level=0):
        # Python's C code passes a list, and then looks for the module under the name that it gave.
        if isinstance(fromlist, list) or not (globals or {}).get("__name__", "").startswith("tests."):
            return stock(name, globals, locals, fromlist, level)
        if name == "lightning_coll" and fromlist:
            return SimpleNamespace(**{each: ours(each) for each in fromlist})
        if name == "lightning.pytorch" and not fromlist:
            return SimpleNamespace(pytorch=importlib.import_module("pytorch_lightning"))
        return stock(twin_name(name), globals, locals, fromlist, level)

    def ours(name):
        package = "lightning_coll.pytorch_lightning" if name in ("CollStrategy", "callbacks") else "lightning_coll"
        return getattr(stock(package, fromlist=[name]), name)

    builtins.__import__ = redirected
