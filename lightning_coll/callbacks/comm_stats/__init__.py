"""``CommStats`` and its measurements."""
