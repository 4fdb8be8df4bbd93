# Where a step's time goes, and which rank is slow.
defaults:
  - /coll_comm_stats@comm_stats
