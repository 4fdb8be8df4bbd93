"""A checkpoint holds references to the environment's values, and lists them under our key."""

import functools
import hashlib
import os
import secrets
from typing import Any

from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.checkpoints.plain import to_plain
from lightning_coll.engines.hydra_jobs import environment
from lightning_coll.process.env_values import noted, variable_of
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_ENTRY = "environment"
_SALT = secrets.token_hex(16)
_RUN_STATE = ("state_dict", "optimizer_states", "loops")


def conceal_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Make Lightning's entries plain. The run's own state, and the paths of its files, must not follow a variable."""
    callbacks = checkpoint.get("callbacks", {})
    others = {name: one for name, one in callbacks.items() if not (isinstance(one, dict) and "best_model_path" in one)}
    settings = {key: item for key, item in checkpoint.items() if key not in (*_RUN_STATE, "callbacks", STATE_KEY)}
    (settings, others), references = environment.concealed((settings, others))
    checkpoint.update(settings, **({"callbacks": callbacks | others} if callbacks else {}))
    rest = {key: checkpoint[key] for key in (*_RUN_STATE, "callbacks") if key in checkpoint}
    rest, more = environment.concealed(rest, only_credentials=True)
    checkpoint.update(rest)
    checkpoint[STATE_KEY] = _listing(checkpoint[STATE_KEY], references | more)


def stored_state(state: dict[str, Any]) -> dict[str, Any]:
    """What is under our key, as it is stored."""
    return _listing(*environment.concealed(to_plain(state), only_credentials=True))


def reveal_checkpoint(checkpoint: dict[str, Any], resuming: bool = False) -> None:
    """Put this process's values in place of the references.

    A stranger's file could name any variable, so it gets only values that its writer knew. A run that resumes from
    it also gives those that its own config reads, which may have changed since.
    """
    state = checkpoint.get(STATE_KEY)
    listed = state.get(_ENTRY, {}) if isinstance(state, dict) else {}
    proofs = {one: listed[one] for one in environment.held_in(checkpoint, listed)}  # less what the caller has replaced
    own = {reference for reference, _ in noted()} if resuming else set()
    unset = {reference for reference in proofs if variable_of(reference) not in os.environ}
    same = {one for one in proofs.keys() - unset if _proof(one, proofs[one][0]) == proofs[one]}
    known = same | (own & proofs.keys() - unset)
    restored = {key: item for key, item in checkpoint.items() if "hyper_parameters" not in str(key)}
    if changed := sorted(map(variable_of, environment.held_in(restored, known - same))):
        log.warning("The saved state held earlier values of %s. It is restored with today's.", ", ".join(changed))
    if proofs:
        checkpoint.update(environment.revealed(checkpoint, known | unset))
    if lacking := sorted({variable_of(reference) for reference in proofs.keys() - known}):
        log.warning(
            "The checkpoint's settings came from environment variables that are unset here, or have another value: %s. "
            "Such a setting is the text ${oc.env:NAME}, or the config's default for an unset variable. Set them as "
            "they were, or pass the arguments by name.",
            ", ".join(lacking),
        )


def reveal_hyperparameters(checkpoint: dict[str, Any]) -> None:
    """For ``load_from_checkpoint``, which builds the module from them."""
    reveal_checkpoint(checkpoint)
    saved = [item for key, item in checkpoint.items() if "hyper_parameters" in str(key)]
    if _ENTRY in checkpoint.get(STATE_KEY, ()) and environment.COMPUTED in str(saved):
        log.warning(
            "Settings that a resolver computed from the environment were not saved: the module gets the text %s...>. "
            "Pass those arguments by name.",
            environment.COMPUTED,
        )


def _listing(state: dict[str, Any], references: set[str]) -> dict[str, Any]:
    proofs = {reference: _proof(reference, _SALT) for reference in sorted(references)}
    return state | {_ENTRY: state.get(_ENTRY, {}) | proofs} if proofs else state


def _proof(reference: str, salt: str) -> list[str]:
    """Shows that the writer knew the variable's value, as a password's hash does."""
    return [salt, _hash(os.environ.get(variable_of(reference), ""), salt)]


@functools.cache
def _hash(value: str, salt: str) -> str:
    return hashlib.scrypt(os.fsencode(value), salt=salt.encode(), n=2**14, r=8, p=1).hex()
