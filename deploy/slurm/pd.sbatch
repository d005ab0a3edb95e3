#!/bin/bash
# Runs one pd node on each of the job's hosts, and a router on the first. Settings come from PD_* variables.
#
#     PD_API_KEY=... sbatch --nodes 4 deploy/slurm/pd.sbatch [MODEL]
#
#SBATCH --job-name=pd
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --propagate=NONE
#SBATCH --signal=B:TERM@330
set -u

fail() {
    echo "pd: error: $1" >&2
    exit 1
}

[[ ${SLURM_JOB_NODELIST-} ]] || fail "submit this script with sbatch"
[[ ${PD_API_KEY-} ]] || fail "set PD_API_KEY, since the cluster's other users can reach the router"
(($# <= 1)) || fail "the only argument is the model; give settings as PD_* variables"

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
prefill=${PREFILL_HOSTS:-$((${#hosts[@]} / 2))}
[[ $prefill =~ ^(0|[1-9][0-9]{0,5})$ && $prefill -lt ${#hosts[@]} ]] ||
    fail "PREFILL_HOSTS should be a number below ${#hosts[@]}, so that a host is left to decode"

export PD_MODEL=${1:-${PD_MODEL-}}
export PD_SECRET=${PD_SECRET:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export PD_HOST=${PD_HOST:-0.0.0.0} PD_CLUSTER_HOST=0.0.0.0
export PD_PORT=${PD_PORT:-8000} PD_CONTROL_PORT=${PD_CONTROL_PORT:-8001}
export PD_ROUTER=${PD_ROUTER:-$(hostname):$PD_CONTROL_PORT}
export SLURM_EXPORT_ENV=ALL # After `sbatch --export=NAME`, srun would pass on only that variable.

# Starts a node again whenever it ends, until it has ended three times in a row within five minutes of its start.
keep_running() {
    local role=$1 host=$2 short_lives=0
    while ((short_lives < 3)); do
        SECONDS=0
        srun --nodes=1 --ntasks=1 --nodelist="$host" --cpu-bind=none --job-name="$role-$host" \
            pd "$role" --node-id "$role-$host"
        short_lives=$((SECONDS < 300 ? short_lives + 1 : 0))
        sleep 1
    done
    echo "giving up on $role-$host" >&2
}

# Returns once no decode node is left.
run_nodes() {
    local host decoders=()
    for host in "${hosts[@]:0:prefill}"; do
        keep_running prefill "$host" &
    done
    for host in "${hosts[@]:prefill}"; do
        keep_running decode "$host" &
        decoders+=($!)
    done
    wait "${decoders[@]}"
}

echo "the API will be at http://$(hostname):$PD_PORT/v1"
pd router &
router=$!

set -m # The nodes' loops get a process group, so that one signal ends them all.
run_nodes &
nodes=$!
set +m

# The nodes stay until the router has finished its requests.
trap 'kill "$router"; wait "$router"; exit $?' TERM
trap 'kill -- "$router" "-$nodes" 2>/dev/null' EXIT
wait -n
fail "the router or the last decode node has ended"
