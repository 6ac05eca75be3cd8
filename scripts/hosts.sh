#!/usr/bin/env bash
# Runs a command under Open MPI on several hosts, which are network namespaces of this machine.
set -euo pipefail

usage() {
  cat <<'END'
Usage: scripts/hosts.sh [FLAGS] COMMAND [ARGUMENT...]

  --hosts N            They are named host0, host1, ... [2]
  --ranks-per-host N   [1]
  --rate RATE          Of each host's link, each way, as tc spells it; or none [1gbit]
  --slow HOST:RATE     Another rate for one host, such as 2:50mbit
  --round-robin        Place the ranks on the hosts in turn
  --cut HOST:SECONDS   Take a host's link down this long after the start
  --limit SECONDS      End the run after this long

It needs Open MPI 4 and the right to make namespaces, and exits with 77 without them. The ranks get
this environment. At the end, standard error has the bytes that each host's interface sent.
END
}

refuse() {
  echo "hosts.sh: $*" >&2
  exit 2
}

# mpirun calls this script in place of ssh, and the rest is a command line for the host's shell.
if [[ ${1-} == --enter ]]; then
  host=$2
  shift 2
  exec ip netns exec "$MPX_HOSTS_ID-$host" unshare --uts sh -c "hostname $host; $*"
fi

hosts=2 ranks=1 rate=1gbit map=slot cut='' limit=0
declare -A rates=()
while [[ ${1-} == -* ]]; do
  case $1 in
    -h | --help) usage && exit ;;
    --) shift && break ;;
    --round-robin) map=node && shift && continue ;;
    --hosts | --ranks-per-host | --rate | --slow | --cut | --limit) (($# > 1)) || refuse "$1 needs a value" ;;&
    --hosts) hosts=$2 ;;
    --ranks-per-host) ranks=$2 ;;
    --rate) rate=$2 ;;
    --limit) limit=$2 ;;
    --slow) [[ $2 =~ ^(0|[1-9][0-9]*):(.+)$ ]] || refuse "--slow takes HOST:RATE" ;;&
    --slow) rates[${BASH_REMATCH[1]}]=${BASH_REMATCH[2]} ;;
    --cut) [[ $2 =~ ^(0|[1-9][0-9]*):[0-9]+(\.[0-9]+)?$ ]] || refuse "--cut takes HOST:SECONDS" ;;&
    --cut) cut=$2 ;;
    *) refuse "there is no flag $1 (see --help)" ;;
  esac
  shift 2
done
(($# > 0)) || refuse "there is no command (see --help)"
if ! [[ $hosts =~ ^[1-9][0-9]{0,2}$ ]] || ((hosts > 250)); then refuse "--hosts takes 1 to 250"; fi
[[ $ranks =~ ^[1-9][0-9]{0,3}$ ]] || refuse "--ranks-per-host takes 1 to 9999"
[[ $limit =~ ^[0-9]+$ ]] || refuse "--limit takes whole seconds"
for host in "${!rates[@]}" ${cut:+"${cut%:*}"}; do
  ((host < hosts)) || refuse "there is no host $host among $hosts"
done
for value in "$rate" "${rates[@]}"; do
  [[ $value =~ ^(none|[0-9.]+[kmgKMG]?(bit|bps))$ ]] || refuse "'$value' is not a rate, such as 100mbit"
done
program=$(command -v -- "$1") || refuse "cannot find the command $1"
shift

if [[ $(mpirun --version 2>&1) != *'Open MPI) 4.'* ]]; then
  echo "hosts.sh: skipped, since it needs the mpirun of Open MPI 4" >&2
  exit 77
fi

export MPX_HOSTS_ID=mpx-$$
self=$(realpath "${BASH_SOURCE[0]}")
switch=$MPX_HOSTS_ID-switch
made=()
children=()

on() {
  local host=$1
  shift
  ip netns exec "$MPX_HOSTS_ID-host$host" "$@"
}

# Whatever is still in a namespace was started here.
# shellcheck disable=SC2317 # The trap calls it.
clean_up() {
  local space
  ((${#children[@]} == 0)) || kill "${children[@]}" 2>/dev/null || true
  for space in "${made[@]}"; do
    ip netns pids "$space" | xargs -r kill -KILL 2>/dev/null || true
    ip netns delete "$space"
  done
  [[ -z ${work-} ]] || rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP

if ! problem=$({ unshare --uts true && tc -V >/dev/null && ip netns add "$switch"; } 2>&1); then
  echo "hosts.sh: skipped, since it cannot make hosts here: $problem" >&2
  exit 77
fi
made+=("$switch")
work=$(mktemp -d)
# As in a cluster, mpirun has a network of its own, eth1, which is neither shaped, counted nor cut.
for net in 0 1; do ip -n "$switch" link add "bridge$net" up type bridge; done

# The burst holds the largest packet that the kernel hands a veth, which is then not cut up.
shape() { [[ $3 == none ]] || tc -n "$1" qdisc add dev "$2" root tbf rate "$3" burst 128kb limit 8mb; }

list=''
for ((host = 0; host < hosts; ++host)); do
  space=$MPX_HOSTS_ID-host$host
  ip netns add "$space"
  made+=("$space")
  ip -n "$space" link set lo up
  for net in 0 1; do
    ip -n "$switch" link add "port$net-$host" type veth peer name "eth$net" netns "$space"
    ip -n "$switch" link set "port$net-$host" master "bridge$net" up
    ip -n "$space" address add "10.77.$net.$((host + 1))/24" dev "eth$net"
    ip -n "$space" link set "eth$net" up
  done
  shape "$space" eth0 "${rates[$host]-$rate}"
  shape "$switch" "port0-$host" "${rates[$host]-$rate}"
  list+=${list:+,}host$host:$ranks
done

# mpirun splits the name of its agent at spaces and colons.
printf '#!/bin/sh\nexec %q --enter "$@"\n' "$self" >"$work/enter"
chmod +x "$work/enter"
if [[ -n $cut ]]; then
  # It sleeps inside a namespace, where the clean-up finds it.
  { ip netns exec "$switch" sleep "${cut#*:}" && ip -n "$switch" link set "port0-${cut%:*}" down; } >/dev/null 2>&1 &
  children+=($!)
fi

# Open MPI's own files go where they are removed, however it ends.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 TMPDIR=$work
export MPX_SOCKET_IFNAME=${MPX_SOCKET_IFNAME:-eth0}
# shellcheck disable=SC2016 # The inner shell expands it.
ip netns exec "$MPX_HOSTS_ID-host0" unshare --uts sh -c 'hostname host0; exec "$@"' sh \
  timeout --foreground --signal KILL "$limit" mpirun --host "$list" -n $((hosts * ranks)) \
  --map-by "$map" --bind-to none \
  --mca plm_rsh_agent "$work/enter" --mca plm_rsh_no_tree_spawn 1 --mca routed direct \
  --mca pml ob1 --mca btl self,vader,tcp --mca btl_vader_backing_directory "$work" \
  --mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth1 --mca mpi_yield_when_idle 1 \
  --mca rtc ^hwloc "$program" "$@" <&0 &
children+=($!)
status=0 SECONDS=0
wait $! || status=$?
((limit == 0 || status != 137 || SECONDS < limit - 1)) || echo "hosts.sh: ended at the limit of $limit s" >&2
children=("${children[@]:0:${#children[@]}-1}")

for ((host = 0; host < hosts; ++host)); do
  echo "hosts.sh: host$host sent $(on "$host" cat /sys/class/net/eth0/statistics/tx_bytes) bytes" >&2
done
exit "$status"
