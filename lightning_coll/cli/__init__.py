"""The commands ``lightning-coll`` and ``lightning-coll-doctor``."""
