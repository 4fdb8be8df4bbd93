"""Hydra config groups, installed as ``lightning_coll.conf``.

Hydra imports this package when ``pkg://lightning_coll.conf`` is on its search path, and that registers the schemas.
"""

from lightning_coll.conf.schemas import register_schemas

register_schemas()
