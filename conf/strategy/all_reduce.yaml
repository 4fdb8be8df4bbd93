# Every rank holds everything, as under ddp.
defaults:
  - /coll_strategy@_here_
  - _self_

grad_sync: all_reduce
