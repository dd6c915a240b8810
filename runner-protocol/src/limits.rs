//! The resource limits of a session's sandbox, which the tools explain to the agent when it reaches one.

use serde::{Deserialize, Serialize};

/// The limits of the sandbox container. The runner does not enforce them. A limit that is `None` is unknown.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceLimits {
    /// The memory of all of the sandbox's processes together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// How much the temporary directories may hold together before the Pod is evicted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tmp_bytes: Option<u64>,
    /// The size of the volume that holds the workspace and the home directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace_bytes: Option<u64>,
}

/// Formats `byte_count` in the largest binary unit that it reaches, with at most one decimal, such as `1.5 GiB`.
pub fn format_bytes(byte_count: u64) -> String {
    let units = [("TiB", 1_u64 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    match units.into_iter().find(|&(_, unit_bytes)| byte_count >= unit_bytes) {
        Some((unit, unit_bytes)) => format!("{} {unit}", (byte_count as f64 / unit_bytes as f64 * 10.0).round() / 10.0),
        None => format!("{byte_count} bytes"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_count_is_formatted_in_its_largest_unit() {
        let actual = [0, 1023, 1536, 300 << 20, 2 << 30, 1_000_000_000].map(format_bytes);
        assert_eq!(actual, ["0 bytes", "1023 bytes", "1.5 KiB", "300 MiB", "2 GiB", "953.7 MiB"]);
    }
}
