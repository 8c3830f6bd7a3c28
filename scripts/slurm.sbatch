#!/usr/bin/env bash
#SBATCH --job-name=pipeline --nodes=4 --cpus-per-task=1 --ntasks-per-node=16
#
# sbatch scripts/slurm.sbatch experiment.py:spec WORKERS python experiment.py
#
# Runs the collector and the learner on the first node, and WORKERS workers across the allocation.
# The learner's command gets an endpoint as its last argument, for pl.connect(spec, endpoint).
# That is a socket file in the first node's /tmp. A learner that cannot see it, as in a container,
# can connect to $TCP_ENDPOINT.
set -euo pipefail
spec=$1 workers=$2
shift 2

PIPELINE_KEY=$(python -c 'import secrets; print(secrets.token_hex(32))')
export PIPELINE_KEY # srun passes it on
port=$((20000 + SLURM_JOB_ID % 10000))
TCP_ENDPOINT="tcp://$(hostname):$port"
export TCP_ENDPOINT
folder=$(mktemp -d /tmp/pipeline-XXXXXX)
trap 'rm -rf "$folder"' EXIT
near="ipc://$folder/collector" # spares the learner's chunks a second encryption

# A process exits with 0 when the stream ends. After any other exit, start it again.
again='for _ in $(seq 100); do "$@" && exit; sleep 1; done; exit 1'
bash -c "$again" _ pipeline collector "$spec" --endpoint "tcp://${LISTEN:-*}:$port" --endpoint "$near" &
srun --ntasks="$workers" --no-kill bash -c "$again" _ \
    pipeline worker "$spec" --endpoint "$TCP_ENDPOINT" &
"$@" "$near"
