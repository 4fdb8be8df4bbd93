# Stops at a NaN or infinity, and names the rank that it came from.
defaults:
  - /coll_non_finite_guard@non_finite_guard
