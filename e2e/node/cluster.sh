#!/bin/bash
# A throw-away, single-node Kubernetes cluster that needs neither Docker nor a
# registry. It lives in its own network, mount, PID, IPC, UTS and cgroup
# namespaces and has no link to the outside. See ../README.md.
set -euo pipefail

usage() {
  cat >&2 <<EOF
usage: ${0##*/} --tools DIR --work DIR COMMAND
  up [--control-plane-only]   start an empty cluster and wait until it is usable
  exec COMMAND...             run a command inside it (kubectl, helm, pytest)
  build ARGS...               "buildah build ARGS..." inside it, so without network
  load-image NAME|FILE        give the node an image made by "build", or an image archive
  down                        stop everything; WORK/logs and the build cache WORK/build stay
DIR defaults: \$TEST_CLUSTER_TOOLS and \$TEST_CLUSTER_WORK.
EOF
  exit 2
}

NODE=test-node
NODE_IP=10.244.0.1        # bridge address: also the API server and the DNS server
POD_CIDR=10.244.0.0/24
SERVICE_CIDR=10.96.0.0/16
API_SERVICE_IP=10.96.0.1
BUSYBOX_IMAGE=localhost/busybox:local   # doubles as the pause image
PYTHON_IMAGE=localhost/python-base:local
VOLUMES=10

die() { echo "${0##*/}: $*" >&2; exit 1; }
say() { echo "[${SECONDS}s] $*" >&2; }

# wait_for DESCRIPTION COMMAND...
wait_for() {
  local what=$1 deadline=$((SECONDS + 90)); shift
  until "$@" > "$logs/last-wait.log" 2>&1; do
    [[ ! -s $state/exited ]] || die "$(xargs < "$state/exited") exited; see $logs"
    ((SECONDS < deadline)) || die "timed out waiting for $what; see $logs"
    sleep 0.3
  done
  say "$what"
}

# ---------------------------------------------------------------- host side

start_time() { awk '{ sub(/.*\) /, ""); if ($1 != "Z") print $20 }' "/proc/$1/stat" 2>/dev/null; }

# Sets init_pid. The start time guards against a recycled process id.
running() {
  local started
  [[ -s $state/init ]] && read -r init_pid started < "$state/init" &&
    [[ $(start_time "$init_pid") == "$started" ]]
}

# One child of the caller's own cgroup in every hierarchy, so that the caller's
# limits keep applying. Each line of $state/cgroups is "MOUNT_POINT DIRECTORY".
create_cgroups() {
  local controllers path mount dir
  while IFS=: read -r _ controllers path; do
    controllers=${controllers#name=}
    mount=/sys/fs/cgroup/${controllers:-unified}
    mountpoint -q "$mount" || continue
    dir=$mount${path%/}/test-cluster-$$
    mkdir "$dir"
    echo "$mount $dir" >> "$state/cgroups"
    # By default the whole cluster would weigh as much as one process, and starve on a busy host.
    [[ ! -f $dir/cpu.shares ]] || echo 8192 > "$dir/cpu.shares"
    if [[ $controllers == cpuset ]]; then
      cat "$dir/../cpuset.cpus" > "$dir/cpuset.cpus"
      cat "$dir/../cpuset.mems" > "$dir/cpuset.mems"
    fi
  done < /proc/self/cgroup
}

join_cgroups() {
  local dir
  while read -r _ dir; do echo "$BASHPID" > "$dir/cgroup.procs"; done < "$state/cgroups"
}

cmd_up() {
  local mode=node
  case ${1:-} in --control-plane-only) mode=control-plane ;; '') ;; *) usage ;; esac
  ! running || die "already running in $work"
  [[ -x $tools/bin/kube-apiserver ]] || die "no tools in $tools; run install-tools.sh"
  if [[ $mode == node ]]; then
    [[ -f $tools/python-rootfs.tar ]] || die "no node tools in $tools; run install-tools.sh"
    mountpoint -q /sys/fs/cgroup/memory || die "the node needs a cgroup v1 host; use kind here"
  fi
  cmd_down
  mkdir -p "$state" "$logs" "$work/build"
  chmod 711 "$state"
  rm -f "$logs"/*.log
  : > "$state/cgroups"
  trap cmd_down EXIT
  [[ $mode != node ]] || create_cgroups
  (
    join_cgroups
    exec setsid unshare --net --mount --pid --ipc --uts --cgroup --fork \
      "$self" --tools "$tools" --work "$work" _init "$mode"
  ) < /dev/null > "$logs/init.log" 2>&1 &
  local deadline=$((SECONDS + 20))
  until [[ -e $state/isolated ]]; do
    kill -0 $! 2>/dev/null || die "isolation failed: $(< "$logs/init.log")"
    ((SECONDS < deadline)) || die "timed out creating the namespaces; see $logs"
    sleep 0.1
  done
  (cmd_exec "$self" --tools "$tools" --work "$work" _start "$mode")
  trap - EXIT
}

cmd_exec() {
  (($#)) || usage
  running || die "not running in $work"
  join_cgroups
  # A proxy of the host is unreachable from inside and would capture cluster traffic.
  exec nsenter --target "$init_pid" --net --mount --pid --ipc --uts --cgroup \
    env --chdir="$PWD" -u http_proxy -u https_proxy -u all_proxy -u HTTP_PROXY -u HTTPS_PROXY -u ALL_PROXY \
    PATH="$tools/bin:$PATH:/usr/sbin:/sbin" KUBECONFIG="$state/kubeconfig" \
    KUBECACHEDIR="$state/kube-cache" HELM_CACHE_HOME="$state/helm-cache" \
    CONTAINERS_CONF="$state/containers.conf" CONTAINERS_STORAGE_CONF="$state/storage.conf" \
    BUILDAH_ISOLATION=chroot "$@"
}

cmd_down() {
  local dir deadline=$((SECONDS + 30))
  # The kernel ends a whole PID namespace with its first process; the mounts,
  # links and firewall rules go away with the namespaces.
  if running; then kill -KILL "$init_pid"; fi
  while running; do
    ((SECONDS < deadline)) || die "process $init_pid does not end"
    sleep 0.1
  done
  [[ -f $state/cgroups ]] || return 0
  while read -r _ dir; do
    until [[ ! -d $dir ]] || find "$dir" -depth -type d -exec rmdir {} + 2>/dev/null; do
      ((SECONDS < deadline)) || die "cgroup $dir is still busy"
      sleep 0.2
    done
  done < "$state/cgroups"
  rm -rf --one-file-system "$state"
}

# ------------------------------------------------- inside the namespaces

# cover PATH CONTENT: show a private file in place of PATH.
cover() {
  local file=$state/covers/${1//\//_}
  printf '%s\n' "$2" > "$file"
  mount --bind "$file" "$1"
}

inner_init() {
  local mode=$1 pid mount dir setting
  (($$ == 1)) || die "_init is internal"
  read -r pid _ < /proc/self/stat    # /proc is still the host's, so this is the outer id
  echo "$pid $(start_time "$pid")" > "$state/init"

  mount --no-mtab -t tmpfs -o mode=755 tmpfs /run    # first: mount keeps notes in /run
  mount -t proc proc /proc
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net    # per-namespace, stays writable
  mount -o remount,bind,ro /proc/sys
  mount --bind /etc /etc
  mount -o remount,bind,ro /etc
  mkdir -p "$state"/{covers,var-lib,var-log}
  cover /etc/hosts "127.0.0.1 localhost"$'\n'"$NODE_IP $NODE"
  cover /etc/resolv.conf "nameserver $NODE_IP"$'\n'"search svc.cluster.local cluster.local"$'\n'"options ndots:5"
  mount --bind "$state/var-lib" /var/lib
  mount --bind "$state/var-log" /var/log
  hostname "$NODE"

  ip link set lo up
  if [[ $mode == node ]]; then
    # A read-only /sys, with only the cluster's own cgroups visible and writable.
    while read -r mount dir; do
      mkdir -p "/run/cgroup/${mount##*/}"
      mount -t "$(findmnt -no FSTYPE "$mount")" -o "$(findmnt -no FS-OPTIONS "$mount")" \
        cgroup "/run/cgroup/${mount##*/}"
    done < "$state/cgroups"
    umount -R /sys
    mount -t sysfs -o ro sysfs /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r mount _; do
      mkdir "$mount"
      mount --move "/run/cgroup/${mount##*/}" "$mount"
    done < "$state/cgroups"

    # kubelet insists on these machine-wide values; let it read them from plain files.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
      kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
      cover "/proc/sys/${setting%=*}" "${setting#*=}"
    done
    mount --bind /dev/null /dev/kmsg    # the host's kernel log is not the cluster's business
    mount --make-rshared /              # shared among the pods only: unshare made it private first

    ip link add cni0 address 02:00:0a:f4:00:01 type bridge
    ip address add "$NODE_IP/${POD_CIDR#*/}" dev cni0
    ip link set cni0 up
    ip route add "$SERVICE_CIDR" dev cni0    # there is no default route
    echo 1 > /proc/sys/net/ipv4/ip_forward
    echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables
  else
    ip address add "$NODE_IP/32" dev lo
  fi

  touch "$state/isolated"
  while :; do sleep 3600 & wait || :; done    # reap orphans
}

# daemon PROGRAM ARGS...
daemon() {
  # shellcheck disable=SC2016
  setsid -f bash -c '"$@"; echo "$1" >> "$0"' "$state/exited" "$@" < /dev/null > "$logs/$1.log" 2>&1
}

write_credentials() {
  local token
  token=$(openssl rand -hex 16)
  (
    umask 077
    cd "$state"
    new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
    openssl req -x509 "${new_key[@]}" -subj /CN=test-cluster-ca -keyout ca.key -out ca.crt \
      -addext keyUsage=critical,keyCertSign
    openssl req -x509 "${new_key[@]}" -subj /CN=kube-apiserver -keyout api.key -out api.crt \
      -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE \
      -addext "subjectAltName=IP:$NODE_IP,IP:$API_SERVICE_IP,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
    openssl req -x509 "${new_key[@]}" -subj /O=system:masters/CN=kubelet-client -keyout client.key -out client.crt \
      -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE
    openssl ecparam -name prime256v1 -genkey -noout -out service-account.key
    echo "$token,admin,admin,system:masters" > tokens.csv
    cat > kubeconfig <<EOF
apiVersion: v1
kind: Config
current-context: test-cluster
clusters: [{name: test-cluster, cluster: {server: "https://$NODE_IP:6443", certificate-authority: "$state/ca.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test-cluster, context: {cluster: test-cluster, user: admin, namespace: default}}]
EOF
  ) 2> "$logs/openssl.log"
}

start_control_plane() {
  daemon etcd --data-dir "$state/etcd" --logger zap \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --bind-address "$NODE_IP" --advertise-address "$NODE_IP" --service-cluster-ip-range "$SERVICE_CIDR" \
    --tls-cert-file "$state/api.crt" --tls-private-key-file "$state/api.key" \
    --token-auth-file "$state/tokens.csv" --authorization-mode RBAC \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$state/service-account.key" \
    --service-account-signing-key-file "$state/service-account.key" \
    --kubelet-client-certificate "$state/client.crt" --kubelet-client-key "$state/client.key" \
    --kubelet-preferred-address-types InternalIP
  wait_for "API server ready" kubectl get --raw /readyz
  daemon kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --root-ca-file "$state/ca.crt" --service-account-private-key-file "$state/service-account.key" \
    --flex-volume-plugin-dir /var/lib/flex-volume
}

start_containerd() {
  mkdir -p "$state/cni"
  cat > "$state/cni/10-bridge.conflist" <<EOF
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "ipMasq": false,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "$POD_CIDR", "gateway": "$NODE_IP"}]]}
}]}
EOF
  cat > "$state/containerd.toml" <<EOF
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$BUSYBOX_IMAGE"
  restrict_oom_score_adj = true  # never ask for a lower score: that takes CAP_SYS_RESOURCE
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$tools/lib/cni"
    conf_dir = "$state/cni"
EOF
  daemon containerd --config "$state/containerd.toml"
}

# "host" is the cluster's own network namespace here. RUN steps keep the current
# limits: buildah's higher defaults take CAP_SYS_RESOURCE.
inner_build() {
  local files processes
  files=$(ulimit -Hn)
  processes=$(ulimit -Hu)
  buildah build --signature-policy "$tools/etc/containers/policy.json" --pull=never --network host \
    --ulimit "nofile=$files" --ulimit "nproc=${processes/unlimited/-1}" "$@"
}

build_base_images() {
  local context=$state/base-images applet
  printf '[storage]\ndriver = "overlay"\ngraphroot = "%s"\nrunroot = "/run/buildah"\n' \
    "$work/build" > "$state/storage.conf"
  printf '[engine]\nhelper_binaries_dir = ["%s"]\n[network]\nnetwork_config_dir = "/run/buildah-net"\n' \
    "$tools/deb/usr/lib/podman" > "$state/containers.conf"
  if ! buildah inspect --type image "$BUSYBOX_IMAGE" &> /dev/null; then
    mkdir -p "$context/bin"
    cp "$tools/deb/bin/busybox" "$context/bin/"
    for applet in $("$context/bin/busybox" --list); do
      [[ $applet == busybox ]] || ln -s busybox "$context/bin/$applet"
    done
    inner_build -q -t "$BUSYBOX_IMAGE" -f - "$context" <<EOF
FROM scratch
COPY bin /bin
CMD ["/bin/sleep", "2147483647"]
EOF
  fi
  if ! buildah inspect --type image "$PYTHON_IMAGE" &> /dev/null; then
    inner_build -q -t "$PYTHON_IMAGE" -f - "$tools" <<EOF
FROM scratch
ADD python-rootfs.tar /
ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
CMD ["python3"]
EOF
  fi
}

start_node() {
  cat > "$state/kubelet.yaml" <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}, x509: {clientCAFile: "$state/ca.crt"}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
volumePluginDir: /var/lib/flex-volume
clusterDomain: cluster.local
clusterDNS: [$NODE_IP]
resolvConf: ""
# Images cannot be pulled again, and the disk is shared: never collect or evict for space.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
EOF
  cat > "$state/Corefile" <<EOF
.:53 {
  bind $NODE_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG test-cluster
    pods insecure
  }
}
EOF
  daemon kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
  daemon kubelet --kubeconfig "$KUBECONFIG" --config "$state/kubelet.yaml" --node-ip "$NODE_IP"
  daemon coredns -conf "$state/Corefile"
  wait_for "node registered" kubectl get node "$NODE"
  daemon kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode nftables --cluster-cidr "$POD_CIDR" \
    --oom-score-adj 0 --conntrack-max-per-core 0
}

# Like kind, a default StorageClass named "standard"; but a fixed pool, each volume used once.
volume_manifests() {
  local i
  cat <<EOF
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: standard, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
EOF
  for ((i = 0; i < VOLUMES; i++)); do
    install -d -m 777 "/var/lib/volumes/$i"
    cat <<EOF
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: volume-$i}
spec:
  storageClassName: standard
  capacity: {storage: 100Gi}
  accessModes: [ReadWriteOnce]
  hostPath: {path: /var/lib/volumes/$i}
EOF
  done
}

node_schedulable() {
  [[ $(kubectl get node "$NODE" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

inner_load_image() {
  local archive=$1
  if [[ ! -f $archive ]]; then
    archive=$state/image-$$.tar
    buildah push -q --signature-policy "$tools/etc/containers/policy.json" "$1" "docker-archive:$archive:$1"
  fi
  ctr --namespace k8s.io images import "$archive"
  [[ $archive == "$1" ]] || rm "$archive"
}

inner_start() {
  local mode=$1
  write_credentials
  if [[ $mode == node ]]; then
    start_containerd
    build_base_images > "$logs/base-images.log" 2>&1
    say "base images built"
  fi
  start_control_plane
  if [[ $mode == node ]]; then
    wait_for "containerd ready" ctr version
    inner_load_image "$BUSYBOX_IMAGE" >> "$logs/base-images.log"
    start_node
    volume_manifests | kubectl create -f - > /dev/null
    wait_for "node schedulable" node_schedulable
    wait_for "DNS answers" getent hosts kubernetes.default.svc.cluster.local.
    wait_for "Services routed" kubectl --server "https://$API_SERVICE_IP" --request-timeout 2s get --raw /readyz
  fi
  wait_for "default ServiceAccount present" kubectl get serviceaccount default
}

# --------------------------------------------------------------------- main

self=$(realpath "$0")
tools=${TEST_CLUSTER_TOOLS:-}
work=${TEST_CLUSTER_WORK:-}
while [[ $# -ge 2 && $1 == --* ]]; do
  case $1 in --tools) tools=$2 ;; --work) work=$2 ;; *) usage ;; esac
  shift 2
done
[[ -n $tools && -n $work && $# -ge 1 ]] || usage
((EUID == 0)) || die "must run as root"
tools=$(realpath -m "$tools")
work=$(realpath -m "$work")
for path in "$tools" "$work" "$self"; do
  case $path/ in
    /run/* | /var/lib/* | /var/log/* | /etc/*) die "$path is hidden or read-only inside the cluster" ;;
    *[[:space:]]*) die "white space in $path is not supported" ;;
  esac
done
state=$work/cluster-state
logs=$work/logs

command=$1; shift
case $command in
  up) cmd_up "$@" ;;
  down) cmd_down ;;
  exec) cmd_exec "$@" ;;
  build | load-image)
    (($#)) || usage
    [[ -f $state/storage.conf ]] || die "$command needs a running cluster with a node"
    cmd_exec "$self" --tools "$tools" --work "$work" "_$command" "$@" ;;
  _init) inner_init "$@" ;;
  _start | _build | _load-image)
    [[ ${KUBECONFIG:-} == "$state/kubeconfig" && $(hostname) == "$NODE" ]] || die "$command is internal"
    "inner${command//-/_}" "$@" ;;
  *) usage ;;
esac
