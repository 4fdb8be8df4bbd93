#!/bin/bash
# Trains on whichever hosts are alive, and ends with the same bits whatever fails. Run it on each host:
#
#     HEAD=host0 examples/elastic.sh hydra.run.dir=/shared/runs/a trainer.max_steps=100000
#
# All hosts must see that folder. HEAD keeps the list of hosts, so it is the one that must not fail.
# HOSTS is the most that take part. For more than 16 ranks in all, raise strategy.micro_batches_per_step.
# With all_reduce, every rank has the whole state, so the survivors can save the last finished step.

set -euo pipefail

if [[ " $*" != *" hydra.run.dir="* ]]; then
    echo "Pass hydra.run.dir=FOLDER: without a fixed folder, each restart would train from the start." >&2
    exit 2
fi

exec torchrun --nnodes="1:${HOSTS:-2}" --nproc-per-node="${RANKS_PER_HOST:-gpu}" --max-restarts=10 \
    --rdzv-backend=c10d --rdzv-endpoint="${HEAD:?must name one host}" --rdzv-id=lightning-coll \
    -m lightning_coll strategy=invariant strategy.grad_sync=all_reduce strategy.micro_batches_per_step=16 "$@"
