#!/bin/bash
# Trains on a Slurm cluster, with one task for each GPU:
#   sbatch scripts/train.sbatch experiment=asr_librispeech corpus=/data/LibriSpeech run_dir=/shared/runs/first
# Two minutes before the time limit, the run saves and requeues itself, and then resumes.
#SBATCH --job-name=seqtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=10
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun seqtrain train trainer=ddp "$@"
