"""Recipes and example scripts, installed as lightning_coll.examples."""
