# rank<N>.log for each rank, and one readable console.
defaults:
  - /coll_rank_logging@rank_logging
