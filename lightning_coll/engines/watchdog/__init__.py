"""Hang and failure detection, through the store."""
