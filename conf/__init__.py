"""Hydra config groups, installed as lightning_coll.conf."""
