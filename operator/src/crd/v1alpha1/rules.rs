//! Validation patterns and CEL rules that several fields share.

use kube::core::Rule;

pub const OBJECT_NAME_PATTERN: &str = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
pub const LABEL_VALUE_PATTERN: &str = r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$";

/// For a list of volume mounts: none may refer to one of the operator's volumes.
pub fn forbid_operator_volumes() -> Rule {
    Rule::new("self.all(m, !m.name.startsWith('sandbox-'))")
        .message("volumes that start with sandbox- are reserved for the operator and cannot be mounted again")
}

/// For a list of volume mounts: none may hide one of the operator's mounts.
pub fn forbid_reserved_mount_paths() -> Rule {
    let reserved =
        "//|/[.][.]?(/|$)|^/(workspace|home|home/agent|tmp|mnt|run)?/?$|^/(sandbox|mnt/memory)(/|$)|^/run/sandbox-";
    Rule::new(format!("self.all(m, m.mountPath.startsWith('/') && !m.mountPath.matches('{reserved}'))")).message(
        "mountPath must be a plain absolute path that does not replace /workspace, /home/agent, /tmp or /run, \
         and is not under /sandbox, /run/sandbox-* or /mnt/memory",
    )
}
