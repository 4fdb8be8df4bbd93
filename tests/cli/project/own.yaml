defaults:
  - strategy: all_reduce
  - callbacks: default
  - trainer: cpu
  - _self_

hydra:
  searchpath: [pkg://lightning_coll.conf]
  run:
    dir: outputs/${now:%H-%M-%S.%f}

stamp: ${now:%S.%f}
failing_rank: null
trainer:
  max_steps: 2
