# shellcheck shell=bash
# Variables and functions that the project's scripts share.
# Outside the Linux-only parts, the scripts must run on bash 3.2, which macOS ships.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

# Downloads and base images are shared between checkouts.
cache=${SANDBOX_OPERATOR_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sandbox-operator}

die() {
  echo "error: $*" >&2
  exit 1
}

log_step() { echo "==> $*" >&2; }

has_command() { command -v "$1" >/dev/null; }

# Prints a short checksum of standard input.
compute_checksum() { cksum | cut -d' ' -f1; }

# Prints the full hash of REVISION.
resolve_commit() { # REVISION
  git -C "$root" rev-parse --verify --quiet --end-of-options "$1^{commit}" ||
    die "revision '$1' is not a commit in $root; a shallow clone needs 'git fetch --unshallow'"
}

# The name of each cache directory includes a checksum of its package list, so checkouts that need
# different versions do not conflict.
conda_packages=(actionlint=1.7 cargo-deny=0.19 kubernetes-client=1.34.3 kubernetes-helm=4.2 nodejs=26 ripgrep=15 shellcheck=0.11)
conda_directory=$cache/programs-$(compute_checksum <<<"${conda_packages[*]}")
venv_directory=$cache/venv-$(compute_checksum <"$root/tests/requirements.txt")
prometheus_directory=$cache/prometheus
export PATH=$venv_directory/bin:$conda_directory/bin:$PATH:$prometheus_directory/usr/bin

is_installed() { [[ -f $1/.complete ]]; } # DIRECTORY

# install_once DIRECTORY COMMAND...: runs COMMAND to populate DIRECTORY, unless an earlier run completed it.
install_once() {
  local directory=$1
  if is_installed "$directory"; then return 0; fi
  mkdir -p "$cache"
  (
    # macOS has no flock, so do not set up two checkouts at the same time there.
    if has_command flock; then flock 9; fi
    if is_installed "$directory"; then exit 0; fi
    rm -rf "$directory"
    "${@:2}" 9>&-
    touch "$directory/.complete"
  ) 9>"$directory.lock"
}

conda_install() { # DIRECTORY PACKAGE...
  has_command micromamba || die "micromamba (https://mamba.readthedocs.io) is required to install ${*:2}"
  log_step "Installing ${*:2}"
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${@:2}" >/dev/null
}

can_apt_install() { ((EUID == 0)) && has_command apt-get; }

apt_install() { # PACKAGE...
  local package missing_packages=()
  for package in "$@"; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing_packages+=("$package")
  done
  ((${#missing_packages[@]})) || return 0
  can_apt_install || die "install these Debian packages, or your system's equivalents: ${missing_packages[*]}"
  log_step "Installing ${missing_packages[*]}"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing_packages[@]}" >/dev/null
}
