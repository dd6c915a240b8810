//! Sentences for the agent that both the runner and the tool server write.

use runner_protocol::{ResourceLimits, format_bytes};

/// Returns `None` if the limit is unknown.
pub fn describe_memory_limit(limits: &ResourceLimits) -> Option<String> {
    Some(format!(
        "The sandbox has a memory limit of {}, which all of its processes and /dev/shm share. \
         Run fewer jobs in parallel, or process the data in parts.",
        format_bytes(limits.memory_bytes?)
    ))
}
