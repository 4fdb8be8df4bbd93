# One of each.
defaults:
  - rank_logging
  - checkpoint
  - replica_check
  - comm_stats
