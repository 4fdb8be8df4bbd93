#!/bin/bash
# Trains on Slurm, and carries on across time limits. Activate your Python environment, then:
#
#     sbatch examples/slurm.sbatch strategy.micro_batches_per_step=16 trainer.max_steps=100000
#
# Options before the file name replace those below. One rank runs on each GPU, so keep those two numbers equal.
# A requeued job may get fewer nodes. With micro_batches_per_step, each step still has the same samples.

#SBATCH --job-name=lightning-coll
#SBATCH --nodes=1-2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit the ranks save a checkpoint, and the job goes back into the queue.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # some releases of srun do not inherit it

# Stop now if the nodes cannot work together.
srun --kill-on-bad-exit lightning-coll-doctor --no-speed

# A requeued job keeps its id, so it finds its own checkpoints. All nodes must see this folder.
srun --kill-on-bad-exit lightning-coll "hydra.run.dir=outputs/slurm-$SLURM_JOB_ID" "$@"
