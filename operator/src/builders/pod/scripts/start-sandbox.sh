# shellcheck shell=bash disable=SC2154 # The container's environment has the __sandbox variables.
# The entry point of the sandbox container. It needs only bash builtins, because the image may have no other program.
# It runs before the network canary, so it must not execute a file that the agent can write.
trap 'exit 0' TERM

export_default() { [[ ${!1+set} ]] || export "$1=$2"; } # NAME VALUE

# The kubelet makes an emptyDir world-writable without the sticky bit, and only root can change that. Ruby refuses such
# a directory. This one is outside /tmp, so that `rm -r /tmp/*` does not delete it.
temporary_directory=/var/tmp/agent
[[ -d $temporary_directory ]] || mkdir -m 1777 $temporary_directory
[[ ! -w $temporary_directory ]] || export_default TMPDIR $temporary_directory

# Git uses this address, and the passwd entry's name, only if no configuration file has an identity.
export_default EMAIL agent@sandbox.invalid

# uv warns whenever it cannot make a hard link from its cache, which is another mount than /workspace.
export_default UV_LINK_MODE copy

# These programs count the node's CPUs. `nproc`, OpenBLAS and PyTorch read OMP_NUM_THREADS.
node_cpus=(/sys/devices/system/cpu/cpu[0-9]*)
if [[ ! -e ${node_cpus[0]} ]] || ((__sandbox_cpu_limit < ${#node_cpus[@]})); then
  for name in OMP_NUM_THREADS GOMAXPROCS PYTHON_CPU_COUNT PYTEST_XDIST_AUTO_NUM_WORKERS; do
    export_default $name "$__sandbox_cpu_limit"
  done
fi

# ssh and Java take the home directory from /etc/passwd. Root's file is not a mount, so that `useradd` can replace it.
if ((UID == 0)) && [[ -w /etc/passwd ]]; then
  passwd=$(</etc/passwd)
  printf '%s\n' "${passwd/:\/root:/":$HOME:"}" >/etc/passwd
fi

printf '%s' "$__sandbox_shell_init" >|"$SANDBOX_RUNNER_SHELL_INIT"
unset __sandbox_cpu_limit __sandbox_shell_init

until [[ -x /sandbox/sandbox-runner ]]; do read -rt 0.01 <> <(:); done
exec /sandbox/sandbox-runner serve-tools --socket /run/sandbox-tools/tools.sock
