# shellcheck shell=bash disable=SC2154 # `cluster` sets the variables.
# The local backend: a real single-node Kubernetes cluster that needs neither Docker nor a registry.
#
# It runs in its own network, mount, PID and cgroup namespaces, with no external route. Keep that isolation: an
# unconfined kubelet rewrites the kernel settings and cgroups of the whole machine.

node_packages=("kubernetes-server=$kubernetes_version" "kubernetes-node=$kubernetes_version" etcd=3.4 runc=1.4 cni-plugins=1.3 coredns=1.8)
node_tools_directory=$cache/node-$(compute_checksum <<<"${node_packages[*]}")
node_ip=10.244.0.1 # The bridge's address, which the node, the API server and DNS use.
backend_directory=$root/tests/cluster/backends/local
export PATH=$node_tools_directory/bin:$PATH:/usr/sbin:/sbin

source "$root/tests/cluster/backends/local/config.sh"
source "$root/tests/cluster/backends/local/images.sh"

install_node_tools() {
  local deb deb_directory=$node_tools_directory/debs
  conda_install "$node_tools_directory/conda" "${node_packages[@]}"
  mkdir -p "$node_tools_directory/bin" "$deb_directory"
  ln -s "$node_tools_directory"/conda/bin/{kube-*,kubelet,etcd,runc,coredns} "$node_tools_directory/bin"
  # The packages are unpacked instead of installed, so that no service starts and none conflicts with Docker's.
  apt-get update -qq
  (cd "$deb_directory" && apt-get download -qq -o APT::Sandbox::User=root containerd catatonit)
  for deb in "$deb_directory"/*.deb; do dpkg-deb --extract "$deb" "$deb_directory"; done
  cp "$deb_directory"/usr/bin/{containerd,containerd-shim-runc-v2,ctr,catatonit} "$node_tools_directory/bin"
  rm -rf "$deb_directory"
  make_pause_image "$node_tools_directory/pause.tar"
}

# Prints the PID of the cluster's init. The start time guards against a reused PID.
get_init_pid() {
  local pid start_time
  [[ -f $state_directory/init.pid ]] && read -r pid start_time <"$state_directory/init.pid" &&
    [[ $(awk '$3 != "Z" { print $22 }' "/proc/$pid/stat" 2>/dev/null) == "$start_time" ]] && echo "$pid"
}

backend_is_up() { get_init_pid >/dev/null; }

run_in_cluster() { # NSENTER-FLAGS... COMMAND...
  local pid
  pid=$(get_init_pid) || die "the cluster is not up"
  nsenter --target "$pid" "$@"
}

wait_until() { # DESCRIPTION COMMAND...
  local deadline=$((SECONDS + 300))
  until ("${@:2}") &>/dev/null; do
    if ((SECONDS > deadline)) || ! kill -0 "$launcher_pid" 2>/dev/null; then
      tail -n 5 "$state_directory"/log/*.log >&2
      die "timed out after 300 s, or the cluster exited, while waiting for $1"
    fi
    sleep 0.5
  done
}

# Creates a child of the caller's cgroup in every hierarchy, and moves this process into it.
join_cgroups() {
  local mount type options controller parent_cgroup group
  while read -r mount type options; do
    controller=$(cut -d, -f2 <<<"$options")
    [[ $type == cgroup ]] || controller=
    parent_cgroup=$(awk -F: -v c="$controller" '$2 == c || index($2, c ",") == 1 { print $3 }' /proc/self/cgroup)
    group=$mount${parent_cgroup%/}/$cluster_name-$$
    echo "$mount $type $options $group" >>"$state_directory/cgroups"
    mkdir "$group"
    if [[ $controller == cpuset ]]; then
      cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
      cat "$group/../cpuset.mems" >"$group/cpuset.mems"
    fi
    echo "$BASHPID" >"$group/cgroup.procs"
  done < <(findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS)
}

node_is_schedulable() {
  [[ $(run_in_cluster --net kubectl get node node -o 'jsonpath={.spec.taints}{.status.conditions[?(@.type=="Ready")].status}') == True ]]
}

backend_up() {
  local mode=$1
  if [[ $(uname) != Linux ]] || ((EUID != 0)) || ! has_command apt-get; then
    die "start Docker, for kind. Without Docker the test cluster needs root on Debian or a system like it"
  fi
  [[ $mode == no-node || -d /sys/fs/cgroup/memory ]] || die "start Docker, for kind. Without Docker the node needs cgroup v1"
  [[ ! $cache/ =~ ^/(run|var/lib|var/log)/ ]] ||
    die "the cluster cannot see /run, /var/lib or /var/log: set SANDBOX_OPERATOR_CACHE to another directory"
  apt_install buildah debian-archive-keyring e2fsprogs iproute2 iptables mmdebstrap mount nftables openssl procps
  install_once "$node_tools_directory" install_node_tools

  log_step "Starting the cluster; its logs are in $state_directory/log"
  mkdir "$state_directory/log"
  echo "$node_ip:$node_port" >"$state_directory/node-port"
  # The cluster runs copies, because its mounts may hide the checkout, and the checkout may change.
  cp "$backend_directory/init" "$backend_directory"/*.py "$state_directory"
  (
    cd "$state_directory" || exit
    umask 077
    write_credentials 2>log/openssl.log
    write_node_config
  )
  (
    cd "$state_directory" || exit
    [[ $mode == no-node ]] || join_cgroups
    exec setsid unshare --net --mount --pid --cgroup --uts --ipc --fork \
      bash init "$mode" "$node_ip" "$node_tools_directory/pause.tar"
  ) </dev/null &>"$state_directory/log/init.log" &
  launcher_pid=$!
  wait_until "the controller manager" run_in_cluster --net kubectl get serviceaccount default
  [[ $mode == node ]] || return 0
  wait_until "the node" node_is_schedulable
  wait_until "kube-proxy" run_in_cluster --net kubectl --server https://10.96.0.1 --request-timeout 1s get --raw /readyz
  wait_until "the NetworkPolicy enforcer" run_in_cluster --net nft list table inet network_policy
  wait_until "volumes" run_in_cluster --net kubectl get storageclass local sized
}

backend_down() {
  local pid group groups=() deadline=$((SECONDS + 120))
  [[ ! -f $state_directory/cgroups ]] || mapfile -t groups < <(cut -d' ' -f4- "$state_directory/cgroups")
  # When a PID namespace's init exits, the kernel kills its other processes, which frees the mounts, their loop
  # devices and the network.
  if pid=$(get_init_pid); then kill -KILL "$pid"; fi
  while get_init_pid >/dev/null; do
    ((SECONDS < deadline)) || die "the cluster's init process $pid did not exit within 120 s"
    # A process in a frozen cgroup does not act on SIGKILL.
    for group in "${groups[@]}"; do
      find "$group" -name freezer.state -exec sh -c 'echo THAWED | tee "$@"' - {} + &>/dev/null || true
    done
    sleep 0.1
  done
  for group in "${groups[@]}"; do
    until [[ ! -d $group ]] || find "$group" -depth -type d -delete 2>/dev/null; do
      ((SECONDS < deadline)) || die "cannot remove the cgroup $group"
      sleep 0.1
    done
  done
  remove_images
}

backend_exec() { exec nsenter --target "$(get_init_pid)" --net -- "$@"; }

backend_run_on_node() { run_in_cluster --net --mount --pid -- "$@"; }

backend_signal() { run_in_cluster --pid kill "-$1" "$(<"$state_directory/$2.pid")"; }
