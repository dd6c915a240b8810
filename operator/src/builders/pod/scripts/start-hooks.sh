# shellcheck shell=sh
# The entry point of the hooks container. It waits for the runner's binary. Some sleep programs reject fractions.
trap 'exit 0' TERM
until [ -x /sandbox/sandbox-runner ]; do sleep 0.02 2>/dev/null || sleep 1; done
exec /sandbox/sandbox-runner serve-hooks --socket /run/sandbox-hooks/hooks.sock
