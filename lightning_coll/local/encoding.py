"""Tells in which encoding a user's file was saved."""

import contextlib

import charset_normalizer


def guess_encoding(*samples: bytes) -> str | None:
    """The encoding that best fits any of ``samples``, or None if they are not text."""
    for sample in samples:  # the library also judges by how much a text looks like prose, and a corpus need not
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in sample.decode():
                return "utf-8"
    matches = sorted(match for sample in samples for match in charset_normalizer.from_bytes(sample))
    if not matches:
        return None
    best = matches[0]
    # The library breaks a tie between code pages by name. This one is by far the most common.
    is_tied = any("cp1252" in match.could_be_from_charset and match.chaos <= best.chaos for match in matches)
    is_code_page = not best.encoding.startswith(("ascii", "utf")) and not best.multi_byte_usage
    return "cp1252" if is_tied and is_code_page else best.encoding
