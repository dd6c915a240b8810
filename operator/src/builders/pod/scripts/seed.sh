# shellcheck shell=bash disable=SC2154 # package-directories.sh and the container's environment assign the variables.
# The seed container, which sees the files that the sandbox container's mounts hide. It can be interrupted at any
# point and run again, and it never changes a directory that already has files.
#
# VOLUME holds the session volume's `workspace`, `home` and `seed` directories. WORKSPACE and HOME_DIRECTORY are where
# the sandbox container mounts the first two. MODE is `copy`, or `skip` to only clean up after an interrupted copy.
volume=$1 workspace=$2 home_directory=$3 mode=$4
export LC_ALL=C
shopt -s dotglob nullglob
umask 022
trap 'exit 1' TERM

fail() {
  echo "$*" >&2
  exit 1
}

has_entries() { # DIRECTORY
  local entries=("$1"/*)
  ((${#entries[@]}))
}

remove_tree() { [[ ! -e $1 ]] || { chmod -R u+rwX "$1" && rm -rf "$1"; }; } # PATH

# Prints the entries of FILE, apart from one with the name `agent`.
print_other_entries() { # FILE
  local line
  [[ -r $1 ]] || return 0
  while IFS= read -r line || [[ $line ]]; do
    [[ $line == agent:* ]] || printf '%s\n' "$line"
  done <"$1"
}

# A lookup by ID finds the first entry. So this user replaces the image's, and the image's group keeps its name.
write_user_database() {
  local file
  for file in "$volume"/seed/{passwd,group}; do
    # The kubelet creates a directory if a Pod mounts the file before it exists.
    [[ ! -d $file ]] || rmdir "$file" || return
  done
  {
    printf 'agent:x:%s:%s:Agent:%s:/bin/bash\n' "$UID" "${GROUPS[0]}" "$__sandbox_home" &&
      print_other_entries /etc/passwd
  } >"$volume/seed/passwd" &&
    { print_other_entries /etc/group && echo "agent:x:${GROUPS[0]}:"; } >"$volume/seed/group"
}

# Prints cp's first errors. Fails unless each is about a file that this user cannot read, or about its metadata.
check_copy_errors() {
  local line line_count=0
  while IFS= read -r line; do
    case $line in
      *'Permission denied' | *'Operation not permitted' | *'not supported') ((line_count++ >= 20)) || echo "$line" ;;
      *) fail "$line" ;;
    esac
  done
}

# Copies the entries of SOURCE, apart from EXCLUDED_NAME, into TARGET if that is empty. The copy gets its final name
# only when it is complete, so that a later run can tell it from the agent's files.
copy_once() { # MARKER_NAME SOURCE TARGET [EXCLUDED_NAME]
  local marker=$volume/seed/$1.done source=$2 target=$3 entry entries=()
  local partial_copy=$target/.sandbox-seed-partial complete_copy=$target/.sandbox-seed
  [[ ! -e $marker ]] || return 0
  remove_tree "$partial_copy"
  if [[ $mode == copy && $source ]] && ! has_entries "$target"; then
    for entry in "$source"/*; do
      [[ $entry == "$source/${4-}" ]] || entries+=("$entry")
    done
  fi
  if ((${#entries[@]})); then
    mkdir -p "$partial_copy" || fail "cannot create $partial_copy"
    cp -a -- "${entries[@]}" "$partial_copy" 2>&1 | (check_copy_errors)
    if ((PIPESTATUS[0] > 1 || PIPESTATUS[1])) || ! mv "$partial_copy" "$complete_copy"; then
      remove_tree "$partial_copy"
      fail "cannot copy $source from the image: increase spec.workspace.size, or set spec.workspace.copyFromImage: false"
    fi
  fi
  entries=()
  for entry in "$complete_copy"/*; do
    [[ ! -e $target/${entry##*/} && ! -L $target/${entry##*/} ]] || continue
    # Only a writable directory can be moved to another parent.
    [[ -L $entry || ! -d $entry || -w $entry ]] || chmod u+w "$entry"
    entries+=("$entry")
  done
  ((${#entries[@]} == 0)) || mv -- "${entries[@]}" "$target" || fail "cannot move the copy of $source into place"
  remove_tree "$complete_copy"
  : >"$marker"
}

# Succeeds if DIRECTORY stays visible in the sandbox container, and is not the root directory.
is_image_directory() { # DIRECTORY
  case $1/ in // | "$workspace"/* | "$home_directory"/* | /tmp/* | /var/tmp/*) return 1 ;; esac
  [[ $1 == /* ]] && has_entries "$1"
}

# The container runtime sets HOME from the image's ENV, or else from the passwd entry of this user ID. A user with
# another ID is the only one in /home. Without either, the home directory starts as `useradd` would create it.
find_image_home() {
  local directory home_directories=(/home/*/)
  image_home=$home_directory
  ! has_entries "$image_home" || return 0
  ((${#home_directories[@]} == 1)) || home_directories=()
  for directory in "${HOME-}" "${home_directories[@]%/}" /etc/skel; do
    image_home=$directory
    ! is_image_directory "$image_home" || return 0
  done
  image_home=
}

((UID == 0)) || write_user_database || echo "cannot write the passwd and group files" >&2
if ! hash chmod cp mkdir mv rm; then
  echo "the image's files are not copied, because it lacks one of the programs chmod, cp, mkdir, mv and rm"
  exit 0
fi
copy_once workspace "$workspace" "$volume/workspace"
find_image_home
copy_once home "$image_home" "$volume/home"
# Root keeps the image's own package directories, which it can write to.
((UID != 0)) || exit 0
for item in "${__package_directories[@]}"; do
  name=${item%=*}
  # The image's `bin` stays on the PATH.
  if ! __is_user_variable "$name" && is_image_directory "${!name-}"; then
    copy_once "$name" "${!name}" "$volume/home/${item#*=}" bin
  fi
done
