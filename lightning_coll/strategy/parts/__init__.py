"""The strategy's concerns, one per module."""
