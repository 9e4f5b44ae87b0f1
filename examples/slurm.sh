#!/usr/bin/env bash
# Trains on two nodes with eight GPUs each. hp-run must be on PATH, and its files on every node.
#
#   hp-opt llama/model.mlir --mesh dp=2,fsdp=8 --target cuda --param-dtype bf16 -o model.plan
#   sbatch slurm.sh model.plan --weights llama --data text.safetensors --steps 1000 --save tuned
#
# There is one task for each of the plan's ranks. Each sees all GPUs of its node, and takes the one
# with its local rank.
#SBATCH --job-name=hyperplan
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
set -euo pipefail

# Some versions of srun do not inherit --cpus-per-task. --kill-on-bad-exit ends the job when a rank
# is killed, and so cannot tell the others.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit hp-run "$@"
