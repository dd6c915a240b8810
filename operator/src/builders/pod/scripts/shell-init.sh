# shellcheck shell=bash disable=SC2154 # package-directories.sh assigns __package_directories.
# Each of the agent's shells sources this before its first command. Its names start with two underscores, so that they
# differ from the agent's.

# Sources the FILEs, and writes the resulting variables and functions to descriptor 3, each followed by a NUL.
# shellcheck disable=SC2329 # The shell that __load_profile starts calls it.
__print_profile_state() { # FILE...
  local __file __files=("$@") __name
  # conda's and nvm's scripts would take these arguments for their own.
  set --
  PS1='$ '
  for __file in "${__files[@]}"; do
    # shellcheck disable=SC1090 # The file is the image's or the agent's.
    source "$__file" 3>&- || :
  done
  set +eu
  IFS=$'\n'
  for __name in $(compgen -v); do
    case $__name in
      # The state of bash itself, and of this function.
      _ | __file | __files | __name | BASH* | COLUMNS | COMP_* | DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS) ;;
      HIST* | IFS | LINENO | LINES | MAILCHECK | OLDPWD | OPTARG | OPTERR | OPTIND | PIPESTATUS | PPID) ;;
      PROMPT_COMMAND | PS[0-4] | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | TMOUT | UID) ;;
      # The shell has no terminal, so these must keep the tool server's values.
      TERM | *EDITOR | VISUAL | *PAGER | *ASKPASS) ;;
      *) __is_user_variable "$__name" || declare -p "$__name" ;;
    esac
  done >&3
  { printf '\0' && declare -f && printf '\0'; } >&3
}

# Runs the profile scripts in a separate, interactive shell, because most of them return early in any other, and some
# exit or wait forever. /etc/profile is left out, because it resets PATH.
__load_profile() {
  local __file __files=() __variables __functions __extglob=-u __is_complete=
  for __file in /etc/bash.bashrc /etc/profile.d/*.sh; do
    [[ ! -r $__file ]] || __files+=("$__file")
  done
  for __file in ~/.bash_profile ~/.bash_login ~/.profile ''; do
    [[ ! -f $__file ]] || break
  done
  [[ -z $__file ]] || __files+=("$__file")
  [[ ! -f ~/.bashrc || $__file && $(<"$__file") == *.bashrc* ]] || __files+=(~/.bashrc)
  ((${#__files[@]})) || return 0

  { IFS= read -rd '' -t 20 __variables && IFS= read -rd '' -t 5 __functions && __is_complete=yes; } < <(
    exec "$BASH" --noprofile --norc -i +m -c \
      "$(declare -p __user_variables && declare -f __is_user_variable __print_profile_state)"'
      __print_profile_state "$@"' bash "${__files[@]}" 3>&1 </dev/null &>/dev/null
  )
  if [[ ! $__is_complete ]]; then
    kill -KILL $! 2>/dev/null
    echo "[The profile scripts exited, or did not finish within 20 s, so none was applied: ${__files[*]}]"
    return
  fi
  __variables=$'\n'$__variables
  # The completion functions cannot be parsed without extglob.
  ! shopt -q extglob || __extglob=-s
  shopt -s extglob
  { eval "${__variables//$'\n'declare /$'\n'declare -g }"; eval "$__functions"; } 2>/dev/null
  shopt $__extglob extglob
}

# If a profile script has removed a directory of ORIGINAL_PATH from PATH, keeps only the script's additions.
__restore_path() { # ORIGINAL_PATH
  local directory directories=$1: is_complete=yes additions=
  while directory=${directories%%:*} && [[ $directories ]]; do
    directories=${directories#*:}
    [[ :$PATH: == *":$directory:"* ]] || is_complete=
  done
  [[ ! $is_complete ]] || return 0
  directories=$PATH:
  while directory=${directories%%:*} && [[ $directories ]]; do
    directories=${directories#*:}
    [[ ! $directory || :$1: == *":$directory:"* ]] || additions+=$directory:
  done
  PATH=$additions$1
}

__prepend_path() { __is_user_variable PATH || [[ :$PATH: == *":$1:"* ]] || PATH=$1:$PATH; } # DIRECTORY

# Succeeds if DIRECTORY is an absolute path that can be neither written nor created.
__is_read_only() { # DIRECTORY
  local directory=$1
  while [[ ! -e $directory && $directory == /*/* ]]; do directory=${directory%/*}; done
  [[ $directory == /* && ! -w $directory ]]
}

# Points the variable NAME at DIRECTORY if its value is read-only, and fails if it changes nothing.
__redirect_variable() { ! __is_user_variable "$1" && __is_read_only "${!1-}" && export "$1=$2"; } # NAME DIRECTORY

# npm's default prefix is the one that Node.js is installed in, and it also locates the global configuration file.
__redirect_npm_prefix() {
  local prefix=${npm_config_prefix-${NPM_CONFIG_PREFIX-}}
  if __is_user_variable NPM_CONFIG_PREFIX || __is_user_variable npm_config_prefix; then return; fi
  if [[ ! $prefix ]]; then
    [[ ! -f ~/.npmrc || $'\n'$(<~/.npmrc) != *$'\n'prefix[\ =]* ]] && hash node 2>/dev/null || return 0
    prefix=${BASH_CMDS[node]%/*/node}
  fi
  __is_read_only "$prefix" || return 0
  [[ ! -f $prefix/etc/npmrc ]] || export NPM_CONFIG_GLOBALCONFIG=${NPM_CONFIG_GLOBALCONFIG-$prefix/etc/npmrc}
  unset npm_config_prefix
  export NPM_CONFIG_PREFIX=~/.local
}

__initialize_shell() {
  local __item __original_path=$PATH
  __load_profile
  __restore_path "$__original_path"
  for __item in "${__package_directories[@]}"; do
    if __redirect_variable "${__item%=*}" "$HOME/${__item#*=}"; then
      case ${__item%=*} in CARGO_HOME | GOPATH | GEM_HOME) __prepend_path "$HOME/${__item#*=}/bin" ;; esac
    fi
  done
  for __item in GOBIN UV_TOOL_BIN_DIR PIPX_BIN_DIR BUN_INSTALL_BIN; do
    __redirect_variable $__item ~/.local/bin
  done
  __redirect_npm_prefix
  # pip installs programs here when the system's site-packages is read-only.
  __prepend_path ~/.local/bin
}

__initialize_shell
unset -f __initialize_shell __is_read_only __is_user_variable __load_profile __prepend_path __print_profile_state \
  __redirect_npm_prefix __redirect_variable __restore_path
unset __package_directories __user_variables
