# shellcheck shell=bash disable=SC2154 # `cluster` sets the variables.
# The kind backend. The images' binaries are compiled in Docker, whose architecture may differ from the host's.

node_container=$cluster_name-control-plane
kind_package=kubernetes-kind=0.31
kind_directory=$cache/kind-$(compute_checksum <<<"$kind_package")
export PATH=$kind_directory/bin:$PATH

backend_is_up() { [[ $(docker inspect --format '{{.State.Running}}' "$node_container" 2>/dev/null) == true ]]; }

backend_up() {
  [[ $1 == node ]] || die "--no-node needs the local backend"
  if has_command micromamba; then install_once "$kind_directory" conda_install "$kind_directory" "$kind_package"; fi
  has_command kind || die "install kind (https://kind.sigs.k8s.io), or install micromamba and let this script fetch it"
  log_step "Starting kind"
  # Without a hostPort, kind picks a free one.
  kind create cluster --name "$cluster_name" --kubeconfig "$KUBECONFIG" --wait 5m \
    --image "kindest/node:v$kubernetes_version" --config - <<END
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
kubeadmConfigPatches:
  - |
    kind: KubeletConfiguration
    maxPods: 250
nodes:
  - role: control-plane
    extraPortMappings:
      - {containerPort: $node_port, listenAddress: 127.0.0.1}
END
  docker port "$node_container" "$node_port/tcp" >"$state_directory/node-port"
}

backend_down() {
  # If kind is not installed, no cluster can exist.
  if has_command kind; then kind delete cluster --name "$cluster_name" --kubeconfig "$KUBECONFIG"; fi
}

backend_exec() { exec "$@"; }

backend_run_on_node() { docker exec "$node_container" "$@"; }

# Not every node image has procps, but each has pidof.
# shellcheck disable=SC2016 # The node's shell expands the arguments.
backend_signal() { backend_run_on_node sh -c 'kill -s "$1" $(pidof "$2")' - "$1" "$2"; }

build_target() { # TARGET IMAGE CONTEXT FLAG...
  # An attestation contains a timestamp, which would give an unchanged image a new ID.
  BUILDX_NO_DEFAULT_ATTESTATIONS=1 docker build --target "$1" --tag "$2" \
    --build-arg "PROFILE=${PROFILE:-release}" "${@:4}" "$3"
}

backend_build_image() { build_target "$1" "$2" "$root"; } # TARGET IMAGE

backend_build_baseline_image() { # COMMIT IMAGE
  # With shared cache mounts, Cargo would reuse the checkout's binaries, which are newer than the commit's files.
  git -C "$root" archive "$1" | build_target operator "$2" - --build-arg "BUILDKIT_CACHE_MOUNT_NS=$1"
}

backend_derive_image() { # BASE CONTEXT IMAGE
  BUILDX_NO_DEFAULT_ATTESTATIONS=1 docker build --quiet --build-arg "BASE_IMAGE=$1" --tag "$3" "$2" >/dev/null
}

backend_build_stock_image() { # CONTEXT TARGET IMAGE
  BUILDX_NO_DEFAULT_ATTESTATIONS=1 docker build --quiet --target "$2" --tag "$3" "$1" >/dev/null
}

backend_build_servers_image() { backend_derive_image "localhost/plain-debian:$cluster_name" "$(dirname "$1")" "$2"; }

# The image is built instead of pulled, because kind cannot load a multi-platform image with missing platforms.
backend_build_base_image() { backend_build_image base "$1"; }

backend_get_image_id() { docker image inspect --format '{{.Id}}' "$1"; }

backend_load_image() { # IMAGE NAME-IN-CLUSTER
  docker tag "$1" "$2"
  kind load docker-image --name "$cluster_name" "$2"
}

# The tests of gVisor report that they were not run.
backend_export_gvisor() { :; }

backend_check_compiled_image() {
  backend_build_image operator "localhost/sandbox-operator:$cluster_name"
  docker run --rm "localhost/sandbox-operator:$cluster_name" --version
}
