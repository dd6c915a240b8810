//! Random ids in the API's format.

/// Returns `prefix`, an underscore and 24 random alphanumeric characters.
pub fn generate_id(prefix: &str) -> String {
    let suffix: String = (0..24).map(|_| fastrand::alphanumeric()).collect();
    format!("{prefix}_{suffix}")
}
