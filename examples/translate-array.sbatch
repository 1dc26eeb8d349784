#!/usr/bin/env bash
# Eight independent jobs that fill one output folder.
#
#     sbatch translate-array.sbatch --src gta5/ --ckpt g_st.safetensors --out gta5-real/
#
# If some fail, submit the whole array again: finished images are kept. The array must count from 0.
#SBATCH --array=0-7 --gpus=1 --cpus-per-task=16 --time=1:00:00 --requeue
set -euo pipefail

cyca translate --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "$@"
