# One of each.
defaults:
  - rank_logging
  - checkpoint
  - replica_check
  - non_finite_guard
  - comm_stats
