//! Object names. The API's IDs are arbitrary text, so a name is a slug of the ID plus a hash or a random suffix.

use sha2::{Digest, Sha256};

/// With its suffixes, a Pod's name then fits in the 63 characters of a host name.
const MAX_SLUG_LENGTH: usize = 32;

/// The name of a session's `SandboxSession`.
pub fn get_session_name(environment_id: &str, session_id: &str) -> String {
    format!("{}-{}", to_slug(session_id), compute_short_hash(format!("{environment_id}/{session_id}")))
}

/// A new name for the Pod and the Secret of one run.
pub fn generate_run_name(session_name: &str) -> String {
    format!("{session_name}-{}", generate_suffix(6))
}

/// A new name for a warm Pod, its Secret and its PVC.
pub fn generate_warm_name(environment_id: &str) -> String {
    format!("{}{}", get_warm_prefix(environment_id), generate_suffix(10))
}

/// Whether the operator can have generated `pvc_name` for this session's workspace.
pub fn is_pvc_name_of_session(pvc_name: &str, environment_id: &str, session_name: &str) -> bool {
    pvc_name.starts_with(session_name) || pvc_name.starts_with(&get_warm_prefix(environment_id))
}

fn get_warm_prefix(environment_id: &str) -> String {
    format!("warm-{}-", to_slug(environment_id))
}

pub fn get_network_policy_name(environment_id: &str) -> String {
    format!("sandbox-{}-{}", to_slug(environment_id), compute_short_hash(environment_id))
}

/// The first 64 bits of the SHA-256 of `bytes`, in hexadecimal.
pub(super) fn compute_short_hash(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..8])
}

fn to_slug(id: &str) -> String {
    let is_separator = |character: char| !character.is_ascii_alphanumeric();
    let words: Vec<_> = id.split(is_separator).filter(|word| !word.is_empty()).collect();
    let mut slug = words.join("-").to_ascii_lowercase();
    slug.truncate(MAX_SLUG_LENGTH);
    if slug.is_empty() { "id".into() } else { slug.trim_end_matches('-').into() }
}

fn generate_suffix(length: usize) -> String {
    // The alphabet of Kubernetes' `generateName`. It has no vowels, so a suffix cannot spell a word.
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    (0..length).map(|_| char::from(ALPHABET[fastrand::usize(..ALPHABET.len())])).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn any_session_id_gives_a_valid_and_distinct_name() {
        let long_ids = ["x".repeat(5000), "x".repeat(5001), format!("{}_tail", "x".repeat(31))];
        let ids = ["sesn_Ab", "sesn_aB", "sesn-ab", "", "___", "../x", "会话", "a b\n"].map(String::from);
        let mut names = HashSet::new();
        for id in ids.iter().chain(&long_ids) {
            let session_name = get_session_name("env_1", id);
            let pod_name = generate_run_name(&session_name);
            assert!(pod_name.len() <= 63 && !pod_name.starts_with('-') && !pod_name.contains("--"), "{pod_name}");
            assert!(pod_name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')), "{pod_name}");
            assert!(names.insert(session_name) && names.insert(get_session_name("env_2", id)));
        }
    }

    /// The operator finds stored `SandboxSession` objects by this name, so it can never change.
    #[test]
    fn a_session_name_is_stable() {
        assert_eq!(get_session_name("env_1", "sesn_Ab"), "sesn-ab-fb5640506b39b642");
    }
}
