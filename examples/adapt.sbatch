#!/usr/bin/env bash
# One training run on two machines with four GPUs each. All paths must be on a file system that both see.
#
#     sbatch adapt.sbatch --src gta5/ --tgt cityscapes/ --out streets.safetensors
#
# If the job is requeued or submitted again, it goes on from its last saved step, on any number of GPUs.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=32 --time=4:00:00 --requeue
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:${PORT:-29500}" \
    -m cyca adapt "$@"
