# Everything is written to Hydra's run folder.
defaults:
  - /coll_trainer@_here_
  - _self_

default_root_dir: ${hydra:runtime.output_dir}
logger:
  _target_: ${oc.select:lightning_package.lightning,lightning.pytorch}.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: metrics
