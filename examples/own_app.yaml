defaults:
  - strategy: reduce_scatter
  - callbacks: default
  - trainer: cpu
  - _self_

hydra:
  searchpath: [pkg://lightning_coll.conf]

model:
  width: 64
  lr: 1.0e-2

trainer:
  max_epochs: 3
  log_every_n_steps: 10
