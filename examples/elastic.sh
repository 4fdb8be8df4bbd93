#!/bin/bash
# Trains on whichever hosts are alive, and ends with the same bits whatever fails. Run it on each host:
#
#     HEAD=host0 examples/elastic.sh hydra.run.dir=/shared/runs/a trainer.max_steps=100000
#
# All hosts must see that folder. HEAD keeps the list of hosts, so it is the one that must not fail.

set -euo pipefail

exec torchrun --nnodes="1:${HOSTS:-2}" --nproc-per-node="${RANKS_PER_HOST:-gpu}" --max-restarts=10 \
    --rdzv-backend=c10d --rdzv-endpoint="${HEAD:?must name one host}" --rdzv-id=lightning-coll \
    -m lightning_coll strategy=invariant strategy.micro_batches_per_step=16 "$@"
