# shellcheck shell=bash disable=SC2154 # `cluster` and local.sh set the variables.
# Builds the local cluster's images: buildah runs the Dockerfile on a base image made from Debian packages.

# The release of the Dockerfile's default base image.
debian_release=trixie
base_image=localhost/debian:$debian_release
# These images have the files that the Dockerfiles copy from the official ones, taken from conda-forge and PyPI.
node_package=nodejs=26 uv_package='uv==0.13.*'
node_and_uv_image=localhost/node-and-uv:$(compute_checksum <<<"$node_package $uv_package")
conda_package=conda=26
conda_image=localhost/conda:$(compute_checksum <<<"$conda_package")

# Uses a separate image store, so that the user's images are not modified. The lock serializes checkouts, because one's
# pruning would remove the intermediate stages of another's build.
buildah() { flock "$cache/images.lock" buildah --root "$cache/images/root" --runroot "$cache/images/run" "$@"; }

# Writes the pause image, which contains one static binary, in the format of `docker save`.
make_pause_image() { # ARCHIVE
  local directory=$1.d
  mkdir "$directory"
  tar -cf "$directory/layer.tar" -C "$node_tools_directory/bin" catatonit
  cat >"$directory/config.json" <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"User": "65535:65535", "Entrypoint": ["/catatonit", "-P"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$directory/layer.tar" | cut -c-64)"]}}
END
  echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:1"], "Layers": ["layer.tar"]}]' >"$directory/manifest.json"
  tar -cf "$1" -C "$directory" manifest.json config.json layer.tar
  rm -rf "$directory"
}

make_base_image() { # DIRECTORY
  local container
  log_step "Making a Debian $debian_release base image"
  mkdir -p "$1"
  # The image uses this machine's APT proxy and date settings.
  apt-config dump --no-empty Acquire::Check-Date Acquire::Check-Valid-Until Acquire::http >"$1/apt.conf"
  mmdebstrap --quiet --variant=minbase --aptopt="$1/apt.conf" "$debian_release" "$1/base.tar"
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$1/base.tar" /
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "$container" "$base_image" >/dev/null
  rm "$1/base.tar"
}

ensure_base_image() { install_once "$cache/images-$debian_release" make_base_image "$cache/images-$debian_release"; }

backend_build_base_image() {
  ensure_base_image
  buildah tag "$base_image" "$1"
}

build_image() { # BASE CONTEXT IMAGE FLAG...
  buildah build --isolation chroot --pull-never --build-arg "BASE_IMAGE=$1" --tag "$3" "${@:4}" "$2" \
    &>"$state_directory/log/buildah.log" || die "cannot build $3:"$'\n'"$(tail -n 20 "$state_directory/log/buildah.log")"
}

# Downloads in a derived image trust this machine's CAs.
backend_derive_image() {
  local ca_file=/etc/ssl/certs/ca-certificates.crt
  build_image "$@" --layers --volume "$ca_file:$ca_file:ro"
}

# Commits the files in DIRECTORY/root as IMAGE, and deletes them.
commit_files() { # DIRECTORY IMAGE
  local container
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$1/root" /
  buildah commit --quiet --rm "$container" "$2" >/dev/null
  rm -rf "$1/root"
}

make_node_and_uv_image() { # DIRECTORY
  local prefix=$1/root/usr/local
  conda_install "$prefix/lib/nodejs" --relocate-prefix /usr/local/lib/nodejs "$node_package"
  mkdir "$prefix/bin"
  ln -s ../lib/nodejs/bin/{node,npm,npx} "$prefix/bin"
  pip install --quiet --only-binary :all: --target "$1/uv" "$uv_package"
  mv "$1"/uv/bin/{uv,uvx} "$1/root"
  commit_files "$1" "$node_and_uv_image"
}

ensure_node_and_uv_image() {
  local directory=$cache/images-node-and-uv-${node_and_uv_image##*:}
  install_once "$directory" make_node_and_uv_image "$directory"
}

make_conda_image() { # DIRECTORY
  conda_install "$1/root/opt/conda" --relocate-prefix /opt/conda "$conda_package"
  commit_files "$1" "$conda_image"
}

backend_build_stock_image() { # CONTEXT TARGET IMAGE
  local conda_cache=$cache/images-conda-${conda_image##*:}
  ensure_node_and_uv_image
  install_once "$conda_cache" make_conda_image "$conda_cache"
  build_image "$base_image" "$1" "$3" --layers --target "$2" \
    --build-arg "NODE_IMAGE=$node_and_uv_image" --build-arg "CONDA_IMAGE=$conda_image"
}

make_servers_image() { # DIRECTORY DOCKERFILE IMAGE
  conda_install "$1/conda" rclone=1.73
  build_image "$base_image" "$1/conda/bin" "$3" --file "$2" --build-arg RCLONE=prebuilt
  rm -rf "$1/conda"
}

backend_build_servers_image() { # DOCKERFILE IMAGE
  local version
  version=$debian_release-$(compute_checksum <"$1")
  install_once "$cache/images-servers-$version" make_servers_image "$cache/images-servers-$version" "$1" "localhost/test-servers:$version"
  buildah tag "localhost/test-servers:$version" "$2"
}

build_target() { # TARGET IMAGE SOURCE-DIRECTORY BINARY-DIRECTORY
  local source_directory=$3 binary_directory=$4 context=$state_directory/context layers=false
  ensure_base_image
  rm -rf "$context"
  mkdir -p "$context/dist"
  cp "$source_directory/LICENSE" "$source_directory/NOTICE" "$context"
  case $1 in
    operator) cp "$binary_directory/sandbox-operator" "$binary_directory/sandbox-runner" "$context/dist" ;;
    simulator) cp "$binary_directory/agents-simulator" "$context/dist" ;;
    # Only this image builds slowly enough to benefit from layer caching.
    sandbox)
      layers=true
      ensure_node_and_uv_image
      ;;
  esac
  local input_checksum checksum_file=$state_directory/inputs-${2##*/}
  input_checksum=$(cat "$source_directory/Dockerfile" <(find "$context" -type f -exec cat {} +) | compute_checksum)
  [[ $(cat "$checksum_file" 2>/dev/null) != "$input_checksum" ]] || return 0
  build_image "$base_image" "$context" "$2" --layers="$layers" --file "$source_directory/Dockerfile" \
    --build-arg BINARIES=prebuilt --build-arg "NODE_IMAGE=$node_and_uv_image" --build-arg "UV_IMAGE=$node_and_uv_image" \
    --target "$1"
  # A multi-stage build leaves containers behind, which would keep their images from being pruned.
  buildah rm --all >/dev/null
  buildah rmi --prune >/dev/null
  echo "$input_checksum" >"$checksum_file"
}

backend_build_image() { # TARGET IMAGE
  build_target "$1" "$2" "$root" "${BIN_DIR:?run this through make, or set it to the directory of the binaries}"
}

backend_build_baseline_image() { # COMMIT IMAGE
  local revision_directory
  revision_directory=$("$root/scripts/build-revision" "$1")
  build_target operator "$2" "$revision_directory" "$revision_directory/bin"
}

# Copies PATH of IMAGE's file system to DESTINATION.
copy_from_image() { # IMAGE PATH DESTINATION
  local container
  container=$(buildah from --pull-never "$1")
  rm -rf "$3"
  cp -a "$(buildah mount "$container")$2" "$3"
  buildah rm "$container" >/dev/null
}

backend_export_gvisor() { # DIRECTORY
  local name
  mkdir -p "$1"
  if [[ ! -e $1/runsc ]]; then
    build_image "$base_image" "$root/tests/cluster/tools" localhost/gvisor --layers --target gvisor
    copy_from_image localhost/gvisor /usr/bin/runsc "$1/runsc"
  fi
  for name in sandbox-operator sandbox-operator-sandbox; do
    cmp -s "$state_directory/images/$name" "$1/$name.id" && continue
    copy_from_image "localhost/$name:$cluster_name" / "$1/$name"
    cp "$state_directory/images/$name" "$1/$name.id"
  done
}

# Builds the operator image as `docker build .` does by default, and runs its binaries. That image has no libc.
backend_check_compiled_image() {
  local context=$state_directory/rust-context container program
  local rust_image=localhost/rust:$cluster_name image=localhost/compiled-operator:$cluster_name
  ensure_base_image
  rm -rf "$context"
  mkdir -p "$context/toolchain" "$context/tmp"
  cp -a "$(rustc --print sysroot)"/{bin,lib} "$context/toolchain"
  "${CARGO:-cargo}" vendor --quiet --locked --manifest-path "$root/Cargo.toml" "$context/vendor" >/dev/null
  printf '%s\n' '[source.crates-io]' 'replace-with = "vendored"' '[source.vendored]' 'directory = "/usr/local/vendor"' \
    >"$context/config.toml"
  build_image "$base_image" "$context" "$rust_image" --file "$root/tests/cluster/tools/Dockerfile" --target rust
  # buildah keeps cache mounts under TMPDIR. Version 1.28 skips a stage that only the default of an ARG selects.
  TMPDIR=$context/tmp build_image "$base_image" "$root" "$image" --target operator \
    --build-arg BINARIES=compiled --build-arg "RUST_IMAGE=$rust_image" --build-arg "PROFILE=${PROFILE:-release}"
  container=$(buildah from --pull-never "$image")
  for program in /sandbox-operator /sandbox-runner; do
    buildah run --isolation chroot "$container" "$program" --version
  done
  buildah rm --all >/dev/null
  buildah rmi "$image" "$rust_image" >/dev/null
  rm -rf "$context"
}

backend_get_image_id() { buildah inspect --type image --format '{{.FromImageID}}' "$1"; }

backend_load_image() { # IMAGE NAME-IN-CLUSTER
  rm -f "$state_directory/image.tar"
  buildah push --quiet "$1" "docker-archive:$state_directory/image.tar:$2"
  run_in_cluster --mount --pid ctr -n k8s.io images import - <"$state_directory/image.tar" >/dev/null
  rm "$state_directory/image.tar"
}

# Removes the images that contain this checkout's binaries. The others are reused by the next cluster.
remove_images() {
  [[ -d $cache/images ]] || return 0
  buildah rmi localhost/{sandbox-operator,agents-simulator,baseline-operator}:"$cluster_name" &>/dev/null || true
}
