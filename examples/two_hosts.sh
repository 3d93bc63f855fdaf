#!/usr/bin/env bash
# Run a torchrun job as if on two hosts: two new network namespaces, joined only to each other.
# Usage: bash examples/two_hosts.sh ARGUMENTS, which are torchrun's from the script on.
# RATE=100mbit limits the link. It needs Linux with iproute2, and user namespaces or root.
set -euo pipefail

if [ -z "${IN_NAMESPACE:-}" ]; then
    # With process ids of its own, nothing outlives this script.
    IN_NAMESPACE=1 exec unshare --map-root-user --net --mount --pid --kill-child --mount-proc \
        bash "$0" "$@"
fi

mount -t tmpfs none /run
ip link add name link0 type veth peer name link1
for host in 0 1; do
    ip netns add host$host
    ip link set link$host netns host$host
    ip -n host$host address add 10.0.0.$((host + 1))/24 dev link$host
    ip -n host$host link set link$host up
    ip -n host$host link set lo up
    if [ -n "${RATE:-}" ]; then
        tc -n host$host qdisc add dev link$host root tbf rate "$RATE" burst 256kb latency 50ms
    fi
done

for host in 0 1; do
    GLOO_SOCKET_IFNAME=link$host ip netns exec host$host \
        torchrun --nnodes=2 --node-rank=$host --master-addr=10.0.0.1 "$@" &
done
wait -n
wait -n
ip netns exec host0 awk '/link0/ { print "The link carried", $2 + $10, "bytes." }' /proc/net/dev
