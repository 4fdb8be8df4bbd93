"""The values that configs have taken from the environment, and the references that are written in their place."""

import os
import re
from collections.abc import Collection

DISTINCT = 8
"""A shorter value turns up in other text by chance, so it is recognised only under the key that it was read for."""

_REFERENCE = re.compile(r"\$\{oc\.env:([^,{}]+)(?:,(null|'[^']*'))?\}")
_SETTING = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", re.IGNORECASE)

_WORDS = re.compile(r"[^\W\d]+([- ][^\W\d]+)*")
_CREDENTIAL = re.compile(r"token(?!iz)|secret|pass(w|phrase|\b)|_pwd|keys?(\b|_)|auth(?!or)|credential", re.IGNORECASE)

_references: dict[str, str] = {}
_keyed: set[tuple[object, str]] = set()


def reference_to(name: str, *default: object) -> str:
    """As OmegaConf writes it. A default is kept if it is a plain word."""
    if default == (None,):
        return f"${{oc.env:{name},null}}"
    is_plain = default and re.fullmatch(r"[\w./:@+-]*", str(default[0])) and str(default[0]) not in _references
    return f"${{oc.env:{name},'{default[0]}'}}" if is_plain else f"${{oc.env:{name}}}"


def note(reference: str, key: object = None) -> str | None:
    """Remember that the entry ``key`` has read this variable. Returns its value, unless there is nothing to conceal."""
    match = _REFERENCE.fullmatch(reference)
    value = os.environ.get(match[1]) if match else None
    if not match or not value or f"'{value}'" == match[2] or (len(value) < DISTINCT and _SETTING.fullmatch(value)):
        return None
    _references[value] = reference
    _keyed.add((key, value))
    return value


def noted() -> list[tuple[str, object]]:
    """The arguments of `note`, for another process."""
    return [(_references[value], key) for key, value in _keyed]


def conceal(text: str, key: object = None, also: Collection[str] = (), only_credentials: bool = False) -> str:
    """``text`` with references in place of the noted values. ``also``: values that it is known to come from."""
    found = [value for value in list(_references) if value in text and (not only_credentials or _is_credential(value))]
    is_whole = key is not None and (key, text) in _keyed
    # Files are no secret, and a folder such as the home is a part of most paths.
    values = [
        v for v in found if v in also or ((_is_distinct(v) or (is_whole and v == text)) and not os.path.exists(v))
    ]
    if not values:
        return text
    pattern = "|".join(
        [*(_pattern(value, text) for value in sorted(values, key=len, reverse=True)), _REFERENCE.pattern]
    )
    return re.sub(pattern, lambda match: _references.get(match[0], match[0]), text)


def _pattern(value: str, text: str) -> str:
    """The "a" in "data_a" is the last one."""
    apart = rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
    is_common = not _is_distinct(value) and not _is_credential(value)
    return apart if is_common and re.search(apart, text) else re.escape(value)


def _is_distinct(value: str) -> bool:
    """Ordinary words, such as "validation", also stand in labels, vocabularies and the names of metrics."""
    is_ordinary = len(value) < 20 and _WORDS.fullmatch(value) and not _is_credential(value)
    return len(value) >= DISTINCT and not is_ordinary


def _is_credential(value: str) -> bool:
    """By its variable's name, or as a URL with a login."""
    return bool(_CREDENTIAL.search(variable_of(_references[value])) or re.search(r"://[^/]*@", value))


def references_in(text: str) -> set[str]:
    """Those that `conceal` may have put there."""
    return {match[0] for match in _REFERENCE.finditer(text)}.intersection(_references.values())


def reveal(text: str, key: object, references: Collection[str]) -> str | None:
    """``text`` with each of ``references`` replaced by its variable, else by its default, else left as it is."""

    def value_of(match: re.Match[str]) -> str:
        if match[0] not in references:
            return match[0]
        note(match[0], key)
        return os.environ.get(match[1], match[0] if match[2] in (None, "null") else match[2][1:-1])

    revealed = _REFERENCE.sub(value_of, text)
    return None if revealed in references and revealed.endswith(",null}") else revealed


def variable_of(reference: str) -> str:
    match = _REFERENCE.fullmatch(reference)
    return match[1] if match else reference
