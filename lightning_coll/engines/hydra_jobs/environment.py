"""Keeps what a config takes from the environment out of what is saved, and puts it back on loading.

``instantiate`` and ``OmegaConf.resolve`` leave plain strings, so the values are noted as ``oc.env`` reads them.
"""

import contextlib
import sys
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from pathlib import PurePath
from typing import Any

from lightning_coll.engines.hydra_jobs.containers import dotted, map_leaves, without_omegaconf
from lightning_coll.process import env_values

COMPUTED = "<computed from "
"""Begins the text that stands for what a resolver of the user's has made of a value."""
_reads: ContextVar[list[str] | None] = ContextVar("reads", default=None)


def watch() -> None:
    """From now on, note what ``oc.env`` reads."""
    if (omegaconf := sys.modules.get("omegaconf")) is not None:
        resolvers = omegaconf.basecontainer.BaseContainer._resolvers
        if "oc.env" in resolvers and getattr(resolvers["oc.env"], "func", None) is not _noting:
            resolvers["oc.env"] = partial(_noting, resolvers["oc.env"])


def _noting(resolver: Callable[..., Any], root: Any, parent: Any, node: Any, arguments: Any, *rest: Any) -> Any:
    result = resolver(root, parent, node, arguments, *rest)
    value = env_values.note(env_values.reference_to(*arguments), None if node is None else node._key())
    if value is not None and (reads := _reads.get()) is not None:
        reads[:] = [*(read for read in reads if read not in arguments[1:]), value]  # less a default that went unused
    return result


def note_config(config: Any) -> None:
    """Catch up with what an unresolved config may have read before `watch`."""

    def read(node: Any, key: Any) -> Any:
        entry = node._get_node(key)
        if not entry._is_interpolation():
            return node[key]
        if "oc.env" in entry._value():  # other resolvers may have side effects
            node[key]
        return None

    watch()
    without_omegaconf(config, read)


def concealed(
    value: Any, mapping: Callable[[dict[Any, Any]], Any] = dotted, only_credentials: bool = False
) -> tuple[Any, set[str]]:
    """``value`` made plain, with references in place of the environment's values; and those references.

    ``only_credentials`` spares other values in plain strings. Those in configs are always concealed.
    """
    references: set[str] = set()

    def conceal(leaf: Any, key: Any) -> Any:
        if type(leaf) is str:
            leaf = env_values.conceal(leaf, key, only_credentials=only_credentials)
            references.update(env_values.references_in(leaf))
        return leaf

    watch()
    return map_leaves(without_omegaconf(value, _read_concealed, mapping), conceal), references


def held_in(value: Any, references: Collection[str]) -> set[str]:
    """Those of ``references`` that stand somewhere in ``value``."""
    found: set[str] = set()

    def look(leaf: Any, _: Any) -> Any:
        if type(leaf) is str:
            found.update(reference for reference in references if reference in leaf)
        return leaf

    if references:
        map_leaves(value, look)
    return found


def revealed(value: Any, references: Collection[str]) -> Any:
    """Undo `concealed`, with this process's environment. A checkpoint must not run code, so no other resolver runs."""

    def reveal(leaf: Any, key: Any) -> Any:
        if type(leaf) is not str or leaf.startswith(COMPUTED):
            return leaf
        for reference in references:
            if leaf == _decoding(reference) and env_values.note(reference, key):
                return _decoded(reference)
        return env_values.reveal(leaf, key, references)

    return map_leaves(value, reveal)


def _read_concealed(config: Any, key: Any) -> Any:
    reads: list[str] = []
    token = _reads.set(reads)
    try:
        value = config[key]
    finally:
        _reads.reset(token)
    if not reads:
        return value
    distinct = [read for read in reads if len(read) >= env_values.DISTINCT]
    if isinstance(value, str | PurePath) and all(read in str(value) for read in distinct):
        return env_values.conceal(str(value), key, reads)
    # A resolver has made something else of the value. Numbers stay, as does text that it only picked from the config.
    plain, source = without_omegaconf(value), str(config._get_root())

    def drop_new_text(leaf: Any, _: Any) -> Any:
        return None if isinstance(leaf, str | bytes | PurePath) and str(leaf) not in source else leaf

    if not distinct or map_leaves(plain, drop_new_text) is plain:
        return value
    reference = env_values.conceal(reads[0], key, reads)
    if _decoded(reference) == plain:
        return _decoding(reference)
    return f"{COMPUTED}{reference}>"


def _decoding(reference: str) -> str:
    return f"${{oc.decode:{reference}}}"


def _decoded(reference: str) -> Any:
    with contextlib.suppress(Exception):  # OmegaConf is absent, or the value does not parse
        from omegaconf import OmegaConf

        return without_omegaconf(OmegaConf.create([_decoding(reference)]))[0]
    return _decoding(reference)
