# shellcheck shell=sh disable=SC2154 # scripts.rs assigns __user_variables.
# Succeeds if the user's `env` sets the variable NAME. No script changes such a variable.
__is_user_variable() { # NAME
  case " $__user_variables " in *" $1 "*) return 0 ;; esac
  return 1
}
