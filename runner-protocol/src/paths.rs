//! Where files and directories are in a session Pod's containers.

/// The runner's binary in the runner's image.
pub const RUNNER_BINARY: &str = "/sandbox-runner";

/// The working directory of the tools.
pub const WORKSPACE_DIRECTORY: &str = "/workspace";
/// The agent's home directory.
pub const HOME_DIRECTORY: &str = "/home/agent";
/// The parent of the memory stores' mount paths.
pub const MEMORY_DIRECTORY: &str = "/mnt/memory";
/// The runner's state, which outlives the Pod. Only the runner's container mounts it.
pub const STATE_DIRECTORY: &str = "/var/lib/sandbox-runner";

/// A directory that the runner can write and the other containers can only read.
pub const SHARED_DIRECTORY: &str = "/sandbox";
/// The copy of the runner's binary that the other containers execute.
pub const PUBLISHED_BINARY: &str = "/sandbox/sandbox-runner";
/// The directory that read-only memory stores are downloaded to.
pub const READ_ONLY_STORE_DIRECTORY: &str = "/sandbox/memory";
/// The file whose modification time the runner updates for the liveness probe.
pub const LIVENESS_FILE: &str = "/sandbox/alive";

/// The mount path of the work Secret.
pub const WORK_SECRET_DIRECTORY: &str = "/run/sandbox-work";
/// The key of the work Secret that holds the [`Assignment`](crate::Assignment).
pub const ASSIGNMENT_FILE_NAME: &str = "assignment.json";
/// The file that holds the [`Assignment`](crate::Assignment).
pub const ASSIGNMENT_FILE: &str = "/run/sandbox-work/assignment.json";
/// The file that receives the [`Report`](crate::Report). The kubelet copies it into the Pod's status.
pub const REPORT_FILE: &str = "/dev/termination-log";

/// The directory of [`TOOLS_SOCKET`].
pub const TOOLS_SOCKET_DIRECTORY: &str = "/run/sandbox-tools";
/// The socket on which the runner listens for the tool server.
pub const TOOLS_SOCKET: &str = "/run/sandbox-tools/tools.sock";
/// The directory of [`HOOKS_SOCKET`].
pub const HOOKS_SOCKET_DIRECTORY: &str = "/run/sandbox-hooks";
/// The socket on which the runner listens for the hook server.
pub const HOOKS_SOCKET: &str = "/run/sandbox-hooks/hooks.sock";

/// The directory of [`EXTRA_CA_FILE`].
pub const EXTRA_CA_DIRECTORY: &str = "/run/sandbox-cas";
/// The file name of [`EXTRA_CA_FILE`].
pub const EXTRA_CA_FILE_NAME: &str = "extra.pem";
/// Certificate authorities to trust in addition to the system's, in PEM format.
pub const EXTRA_CA_FILE: &str = "/run/sandbox-cas/extra.pem";

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn each_file_is_in_the_directory_that_the_pod_mounts() {
        assert_eq!(Path::new(WORK_SECRET_DIRECTORY).join(ASSIGNMENT_FILE_NAME), Path::new(ASSIGNMENT_FILE));
        assert_eq!(Path::new(EXTRA_CA_DIRECTORY).join(EXTRA_CA_FILE_NAME), Path::new(EXTRA_CA_FILE));
        for (file, directory) in [
            (PUBLISHED_BINARY, SHARED_DIRECTORY),
            (READ_ONLY_STORE_DIRECTORY, SHARED_DIRECTORY),
            (LIVENESS_FILE, SHARED_DIRECTORY),
            (TOOLS_SOCKET, TOOLS_SOCKET_DIRECTORY),
            (HOOKS_SOCKET, HOOKS_SOCKET_DIRECTORY),
        ] {
            assert_eq!(Path::new(file).parent(), Some(Path::new(directory)));
        }
    }
}
