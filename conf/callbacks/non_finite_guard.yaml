# Names where a NaN or inf first arose, and stops or skips the step.
defaults:
  - /coll_non_finite_guard@non_finite_guard
