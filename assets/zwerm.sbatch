#!/bin/bash
# An agent and a command on each node of an allocation, in a cluster made for this job:
#
#     sbatch --nodes 4 zwerm.sbatch python train.py
#
# The folder that it is submitted from must be shared. To watch:
#
#     zwerm --context zwerm-JOB/context.toml
#
# It asks for whole nodes that have a GPU. Options of sbatch override that, as --gpus-per-node=8.
#SBATCH --job-name=zwerm
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
set -euo pipefail

port=${ZWERM_PORT:-7411}
export ZWERM_CONTEXT=$PWD/zwerm-$SLURM_JOB_ID/context.toml
mapfile -t first < <(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 3)
zwerm cluster init "job-$SLURM_JOB_ID" --address "${first[@]/%/:$port}"
ZWERM_JOIN=$(zwerm cluster invite --role node --expires 1d)
export ZWERM_JOIN ZWERM_LISTEN=0.0.0.0:$port

# With --no-kill here and above, a lost node ends neither the step nor the allocation.
srun --no-kill --kill-on-bad-exit=0 bash -euc '
    state=$(mktemp -d)
    zwermd --name "$SLURMD_NODENAME" --state-dir "$state" &
    trap "kill $!; wait; rm -rf \"\$state\"" EXIT
    export ZWERM_AGENT=$state/agent.sock
    until [ -S "$ZWERM_AGENT" ]; do kill -0 $!; sleep 0.1; done
    zwerm --agent "$ZWERM_AGENT" wait --for "nodes=$SLURM_JOB_NUM_NODES" --timeout 5m
    "$@"
' zwerm "$@"
