#!/bin/bash
#SBATCH --job-name=qem-dask
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Convert every scan below a folder: sbatch slurm.sh FOLDER OUT
# A job that is killed or requeued goes on where it stopped. Add --gpus-per-node for GPUs.
#
# As it stands the cluster listens on loopback, which serves one node. For several, name their network:
#     INTERFACE=ib0 sbatch --nodes=4 slurm.sh FOLDER OUT
# Whoever can reach the scheduler can run code as you, so set up TLS first: see docs/clusters.md.
set -euo pipefail

source_folder=$1
out=$2
mkdir -p "$out"
scheduler_file=$(mktemp -d "$out/.cluster-XXXXXX")/scheduler.json # on storage that all nodes share
# The cluster holds nothing worth saving, and a worker that loses its scheduler may never exit by itself.
trap 'kill -KILL $(jobs -p) 2>/dev/null || true; wait 2>/dev/null; rm -r "$(dirname "$scheduler_file")"' EXIT

common=(--interface "${INTERFACE:-lo}" --scheduler-file "$scheduler_file")
common+=(--no-dashboard --dashboard-address 127.0.0.1:0)
dask scheduler "${common[@]}" --port 0 &
srun dask worker "${common[@]}" --nthreads "$SLURM_CPUS_PER_TASK" --no-nanny --death-timeout 120 &

address=$(timeout 300 python -c '
import sys
from distributed import Client

with Client(scheduler_file=sys.argv[1]) as client:
    client.wait_for_workers(1)  # the others join in as they start
    print(client.scheduler.address)
' "$scheduler_file")
python -m qem_dask convert "$source_folder" --out "$out" --verify --scheduler "$address"
