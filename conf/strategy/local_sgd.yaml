# Ranks train alone between averages.
defaults:
  - /coll_strategy@_here_
  - _self_

grad_sync: local_sgd
