#!/usr/bin/env bash
# Starts a Slurm cluster of four nodes in namespaces of its own, and tries examples/slurm on it, and
# the container layouts of docs/guides/cluster.md. It needs root, and the build of scripts/test.sh.
set -euo pipefail
self=$(realpath "${BASH_SOURCE[0]}")
root=${self%/*/*}

# No other machine can reach the cluster, and all of it ends with this script.
if [[ ${1-} != --inside ]]; then
  ((EUID == 0)) || { echo "slurm.sh: run it as root" >&2 && exit 2; }
  [[ -x $root/build/test/bin/mpx-bench ]] || { echo "slurm.sh: run scripts/test.sh first" >&2 && exit 2; }
  # shellcheck source=scripts/setup.sh
  source "$root/scripts/setup.sh"
  mpx_require slurm
  exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$self" --inside
fi

work=$root/build/slurm
rm -rf "$work"
mkdir -p "$work"
cd "$work"
export SLURM_CONF=$work/slurm.conf PATH=$root/build/test/bin:$root/build/venv/bin:$PATH
export PYTHONPATH=$root/build/test/python PYTHONDONTWRITEBYTECODE=1
export OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp

fail() { echo "slurm.sh: FAILED: $*; the logs are in $work" >&2 && exit 1; }

# eventually WHAT COMMAND...
eventually() {
  local deadline=$((SECONDS + 90))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "$1"
    sleep 0.2
  done
}

# expect WHAT FILE PATTERN
expect() {
  grep -Eqz "$3" "$2" || fail "$1: $2 lacks '$3'"
  echo "ok: $1"
}

start_cluster() {
  local node
  hostname head
  mount -t tmpfs tmpfs /run
  printf '127.0.0.1 localhost\n10.78.0.100 head\n' >hosts
  ip link set lo up
  ip link add switch up type bridge
  ip address add 10.78.0.100/24 dev switch
  for node in 1 2 3 4; do
    echo "10.78.0.$node node$node" >>hosts
    ip netns add "node$node"
    ip link add "port$node" type veth peer name eth0 netns "node$node"
    ip link set "port$node" master switch up
    ip -n "node$node" address add "10.78.0.$node/24" dev eth0
    ip -n "node$node" link set eth0 up
    ip -n "node$node" link set lo up
  done
  mount --bind hosts /etc/hosts
  cat >slurm.conf <<END
ClusterName=mpx
SlurmctldHost=head
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/linear
SlurmdParameters=config_overrides
StateSaveLocation="$work/state"
SlurmdSpoolDir=/run/local
SlurmdPidFile=/run/local/pid
TmpFS=/run/local
KillWait=2
NodeName=node[1-4] CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
  echo CgroupPlugin=cgroup/v1 >cgroup.conf # This one needs no cgroups until something uses them.
  mkdir /run/local
  slurmctld -D >slurmctld.log 2>&1 &
  for node in 1 2 3 4; do
    ip netns exec "node$node" unshare --uts \
      sh -c "hostname node$node; mount -t tmpfs tmpfs /run/local; exec slurmd -D" >"node$node.log" 2>&1 &
  done
  eventually "the nodes did not come up" sh -c 'sinfo -h -o "%D %T" | grep -qx "4 idle"'
}

# submit NODES RANKS_PER_NODE FILE ARGUMENT... sets `job`.
submit() { job=$(sbatch --parsable --nodes "$1" --ntasks-per-node "$2" "$root/examples/slurm/$3" "${@:4}"); }

# ends_as STATE
ends_as() {
  eventually "job $job did not end" sh -c "scontrol show job $job | grep -Eq 'JobState=(COMPLETED|FAILED)'"
  [[ $(scontrol show job "$job") == *JobState=$1* ]] || fail "job $job did not end as $1"
}

try_gate() {
  local few=(--collective allreduce -d bf16 --accum fp32) pids
  submit 4 2 gate.sbatch "${few[@]}" && ends_as COMPLETED
  expect "the gate passes 4 nodes" "gate-$job.log" 'ranks: 8  hosts: 4.*# PASSED'

  SLURM_MPI_TYPE=none submit 4 2 gate.sbatch "${few[@]}" && ends_as FAILED
  expect "the gate fails with the wrong --mpi" "gate-$job.json" '^\{[^[]*"ok": false'

  submit 4 1 gate.sbatch "${few[@]}" --duration 10m --timeout 5
  eventually "the gate did not start" grep -q 'ranks: 4' "gate-$job.log"
  mapfile -t pids < <(ip netns pids node3)
  kill -STOP "${pids[@]}"
  eventually "the gate named nobody" grep -q '"stopped"' "gate-$job.json"
  kill -CONT "${pids[@]}"
  ends_as FAILED
  expect "the gate names a stopped node" "gate-$job.json" '"ok": false.*"rank": 2,.  "host": "node3"'
}

try_training() {
  local script=$root/examples/slurm/train.py unbroken
  submit 1 1 train.sbatch "$script" unbroken && ends_as COMPLETED
  unbroken=$(grep 'saved at step 300' "train-$job.log") || fail "training did not finish"

  SLURM_MPI_TYPE=none submit 2 1 train.sbatch "$script" lost && ends_as FAILED
  [[ ! -e lost ]] || fail "a rank trained alone"
  echo "ok: training fails with the wrong --mpi"

  submit 4 1 train.sbatch "$script" preempted
  eventually "training did not start" grep -q '4 ranks start' "train-$job.log"
  scancel --signal USR1 "$job" && ends_as COMPLETED
  expect "a preempted job saves" "train-$job.log" 'saved at step [12]?[0-9]{1,2},'

  submit 2 1 train.sbatch "$script" preempted && ends_as COMPLETED
  expect "it resumes on fewer nodes, and ends with the same weights" "train-$job.log" "2 ranks start at step [1-9].*$unbroken"
}

# layout WHAT PATTERN NODES RANKS_PER_NODE WRAPPER...
layout() {
  MPX_LOG=info timeout 120 srun --mpi=pmix --nodes "$3" --ntasks-per-node "$4" "${@:5}" \
    mpx-bench --sizes 1K,1M -n 2 -w 0 >layout.log 2>&1 || fail "$1"
  expect "$1" layout.log "$2"
}

# shellcheck disable=SC2016 # Each rank's shell expands them.
try_layouts() {
  local container=(unshare --mount --pid --fork --mount-proc)
  layout "one container a host, which a node is" 'on 2 hosts .* use shared memory' 2 2 env
  layout "one container a rank, with the host's name and network" '2 ranks use shared memory' 1 2 "${container[@]}"
  layout "the same, rootless" '2 ranks use shared memory' 1 2 unshare --user --map-root-user "${container[@]}"
  layout "one container a rank, with names of their own" 'each is on a host of its own' 1 2 \
    "${container[@]}" --uts sh -c 'hostname "rank$SLURM_PROCID"; exec "$@"' sh
  layout "one name, and nothing else in common" 'use the transport, not shared memory' 2 1 \
    "${container[@]}" --uts sh -c 'hostname same; exec "$@"' sh
}

start_cluster
try_gate
try_training
try_layouts
echo "slurm.sh: all passed"
