# Stops a run whose ranks no longer hold the same model.
defaults:
  - /coll_replica_check@replica_check
