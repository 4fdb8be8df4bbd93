"""Which optimizers give the same result on any slice of a parameter."""

from collections.abc import Collection

from torch import optim

# Exact types: a subclass may well look at whole tensors.
_ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)


def is_elementwise(optimizer: optim.Optimizer, declared: Collection[str] = ()) -> bool:
    """``declared`` holds further class names: bare, or after their package or module."""
    kind = type(optimizer)
    if kind in _ELEMENTWISE:
        return True
    for name in declared:
        module, _, bare = name.rpartition(".")
        in_module = not module or f"{kind.__module__}.".startswith(f"{module}.")
        if name == f"{kind.__module__}.{kind.__qualname__}" or (bare == kind.__name__ and in_module):
            return True
    return False
