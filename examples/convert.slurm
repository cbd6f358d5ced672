#!/usr/bin/env bash
# Convert and verify a large checkpoint on several nodes that share a file system.
#
#   sbatch examples/convert.slurm SRC DST [deployment options, such as --gpu b200 --tp 8]
#
# A requeued job resumes from the shards that were finished.
#SBATCH --job-name=ckptfix
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --requeue
set -euo pipefail
source=$1 served=$2
shift 2

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
launch=(srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 1 --rdzv-backend c10d
  --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${nodes[0]}:29400" -m)

"${launch[@]}" ckptfix convert "$source" "$served" "$@"
"${launch[@]}" ckptfix verify "$served" --reference "$source"
