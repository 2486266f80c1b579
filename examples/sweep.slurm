#!/usr/bin/env bash
# One shard of a sweep for each task of the array. Submit it again to finish what is missing:
#   sbatch examples/sweep.slurm PLAN.toml DIR
#SBATCH --job-name=afield
#SBATCH --array=1-16
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

afield sweep "$1" --out "$2" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
