# The base of every `lightning-coll` run. List it first in the defaults of your own config.
defaults:
  - _self_
  - strategy: all_reduce
  - callbacks: default
  - trainer: default
  - model: null
  - data: null
  - recipe: null
  - lightning_package: null # lightning.pytorch
  - override hydra/job_logging: none

seed: 0 # of the initial weights, and of the strategy unless it has its own
ckpt_path: last # the newest checkpoint in the run folder, if there is one; or a file; or null
monitor: null # the metric that a job returns to a sweeper; default: the checkpoint's, else val_loss
default_steps: null # the length of a run whose trainer has no max_steps, max_epochs or max_time
digest_every_n_steps: null # log the state's digest this often, to see where two runs part
vars: {} # your own values, for interpolation

hydra:
  job:
    name: lightning-coll
  # With microseconds, so that runs started together neither share nor resume each other's checkpoints.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  job_logging:
    root: { level: INFO, handlers: [] } # RankLogging sees to the console, and gives each rank a file
  callbacks:
    lightning_coll:
      _target_: lightning_coll.engines.hydra_jobs.one_run.OneRun
  help:
    template: |
      lightning-coll [GROUP=CHOICE ...] [KEY=VALUE ...]

      Trains a LightningModule with CollStrategy, on all GPUs or else on 2 CPU ranks.

      Groups:
      $APP_CONFIG_GROUPS
      Common overrides:
        strategy=reduce_scatter          shard gradients and optimizer state
        strategy.compression=bf16        any argument of CollStrategy
        trainer.devices=4                any argument of the Trainer
        trainer.max_steps=1000
        data.path=my.txt                 your own text, for recipe=gpt and recipe=finetune
        hydra.run.dir=runs/a             a fixed run folder: the same command then resumes
        ckpt_path=FILE                   start from this checkpoint
        digest_every_n_steps=10          log a digest of the training state
        '~callbacks.comm_stats'          drop a callback

      Flags:
        --multirun model.lr=1e-3,3e-3    one job for each value
        --config-dir FOLDER              your own configs, such as FOLDER/model/mine.yaml for model=mine
        --cfg job                        print the whole config, with every key, and stop
        --hydra-help                     Hydra's other flags
