# Validates, saves and ends with a moving average of the weights, of which each rank keeps 1/W.
defaults:
  - /coll_sharded_ema@sharded_ema
