# shellcheck shell=bash disable=SC2016,SC2317,SC2329
# The functions with which a shell runs the tool server's commands. For each command, the server writes three lines:
#
#   __rc=;\builtin eval -- 'COMMAND' <&60 >&61 2>&61&&:
#   __rc=$?
#   __end NUMBER
#
# `__rc` is empty while the command runs. Aborting a command discards the rest of the current line, so each step has its
# own. `eval` survives syntax errors, and undoes an `exec >file` when it returns. `&&:` prevents the status of `eval`
# itself from triggering `set -e`, which still applies inside `builtin eval`. Bash reads a pipe one byte at a time, so
# the lines are kept short.
#
# The descriptors are /dev/null (60), the output pipe (61), the status pipe (62), the state file (63) and the script
# pipe (64). What the shell prints between commands, such as `set -x` traces of these functions, is discarded.
#
# A command cannot end the shell by accident. `exit` is a function, and the ERR trap runs before `set -e` exits: both
# abort only the command. Any other exit, such as that of `set -u`, reaches the EXIT trap, which restarts bash in place.

# Moves the inherited descriptors 0 to 3. They are duplicated from descriptors 10 and up, where bash saves redirected
# descriptors, because such duplicates are close-on-exec: programs do not inherit them.
__set_up() {
  exec 10>&- 11>&- 12>&- 13>&- 14>&- 4</dev/null
  { exec 61>&10 62>&11 63>&12 60<&13 64<&14; } >/dev/null 2>/dev/null 3>/dev/null 4</dev/null </dev/null
  exec >/dev/null 2>&1 3>&- 4<&-
  \builtin trap '{ __is_in_call && __abort 1; } 2>/dev/null' URG
  \builtin trap '{ __is_in_call && __exit_call 143; } 2>/dev/null' TERM
  __set_exit_trap
}

__set_exit_trap() {
  \builtin trap '{ __restart_in_place "$?"; } 2>/dev/null' EXIT
}

# Prints the status line of command number $1. While the result is on its way, ends strict mode and writes the state
# file, and then prints the status line of number $1 + 1.
__end() {
  __rc=$((${__exit_code:-${__rc:-0}} & 255))
  \builtin echo ":$1:$__rc" >&62
  \builtin set +eu +o pipefail -E
  # An unclosed `$(` leaves the parser of bash 5.2 in a state that corrupts the heap. Another syntax error resets it.
  [[ $__rc != 2 ]] || \builtin eval ')'
  [[ ! $__exit_code ]] || __leave_trap_handler
  \builtin trap '{ __handle_error "$?"; } 2>/dev/null' ERR
  # The command's own EXIT trap must not run in a later call, where its variables can have other values.
  __set_exit_trap
  { \builtin printf '%s\0' "$PWD" && \builtin declare -px; } >&63
  \builtin echo ":$(($1 + 1)):0" >&62
}

# Succeeds while a command runs, except in a subshell.
__is_in_call() {
  [[ ! ${__rc-0} && $BASHPID == "$$" ]]
}

# Ends the running command with exit code $1. `break` and `return` cannot exit nested functions and loops, but a builtin
# with too many arguments makes bash unwind all of them and continue with the next line of its script.
__abort() {
  __rc=$1 __exit_code=$1
  \builtin set +e
  \builtin shift 1 2
}

# After `__abort` in a trap, bash behaves as if it were still in the handler, and a bare `return` gives a wrong status.
# Running a SIGCHLD trap resets that state. Bash 4 runs that trap only with job control.
__leave_trap_handler() {
  \builtin local __trap __options=$-
  __exit_code=
  __trap=$(\builtin trap -p CHLD)
  \builtin trap '\builtin :' CHLD
  \builtin set -m
  (\builtin :)
  [[ $__options == *m* ]] || \builtin set +m
  \builtin trap - CHLD
  \builtin eval "$__trap"
}

__handle_error() {
  if [[ $- == *e* ]] && __is_in_call; then __exit_call "$1"; fi
}

# In POSIX mode, a function cannot have the name of a special builtin.
\builtin shopt -qo posix || exit() {
  {
    \builtin local __code=${1-$?}
    if __is_in_call; then
      \builtin set +e
      (\builtin exit "$__code")
      __exit_call "$?"
    fi
  } 2>/dev/null
  \builtin exit "$__code"
}

# Runs the EXIT trap that a command has set, if any, and ends the running command with exit code $1.
__exit_call() {
  \builtin local -a __trap
  \builtin set +e
  \builtin eval "__trap=($(\builtin trap -p EXIT))"
  __set_exit_trap
  if [[ ${__trap[2]-} && ${__trap[2]} != *__restart_in_place* ]]; then
    (\builtin exit "$1")
    \builtin eval -- "${__trap[2]}" >&61 2>&61
  fi
  __abort "$1"
}

# Replaces this exiting bash with one that has its variables, functions and options. The process stays the same, so the
# background jobs keep running, but the new bash has no job numbers for them. It continues with the script's next line.
__restart_in_place() {
  \builtin set +eu
  __is_in_call || \builtin return 0
  __rc=$1 __exit_code=$1
  \builtin set -- "$(\builtin jobs -pr)"
  if [[ $1 ]]; then
    \builtin echo '[Background jobs keep running, but jobs, wait and %1 no longer know them.' \
      "Use their PIDs: ${1//$'\n'/ }]" >&61
  fi
  exec 9< <(__print_definitions)
  \builtin unset POSIXLY_CORRECT
  # Descriptor 3 would be close-on-exec if it were duplicated from 63 directly.
  BASH_ENV=/dev/fd/9 exec /bin/bash --noprofile --norc >&63 3>&1 >&61 2>&62 <&64
}

__print_definitions() {
  \builtin local __name
  \builtin echo 'exec 9<&-; unset BASH_ENV; shopt -s extglob; {'
  \builtin declare -f
  \builtin compgen -v | while IFS= \builtin read -r __name; do
    case $__name in
      BASH_ENV) \builtin declare -p BASH_ENV ;;
      BASH* | _ | __name | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS | *RANDOM) ;;
      *) \builtin declare -p "$__name" ;;
    esac
  done
  \builtin echo '} 2>/dev/null; __set_up'
  \builtin alias -p
  \builtin shopt -p
  \builtin set +o
}

# Without a terminal, Vim reads its keys from stderr, and would wait there until the timeout.
__wrap_editors() { # NAME...
  for __name; do
    \builtin eval "$__name() { \\builtin command $__name \"\$@\" 2>/dev/null; }"
  done
}

__set_up
