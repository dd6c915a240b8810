//! Identifiers for the content of a file and for one version of a memory. All are stored in state files.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A SHA-256 digest in lowercase hex, as in the API's `content_sha256`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContentHash(pub String);

impl ContentHash {
    pub fn from_content(content: impl AsRef<[u8]>) -> Self {
        Self(hex::encode(Sha256::digest(content)))
    }

    /// The first 64 bits, which are enough to keep file names unique.
    pub fn as_short_hex(&self) -> &str {
        &self.0[..16]
    }

    pub fn to_short_hash(&self) -> ShortHash {
        let prefix = self.0.get(..16).and_then(|prefix| u64::from_str_radix(prefix, 16).ok());
        prefix.map_or_else(|| ShortHash::from_content(&self.0), ShortHash)
    }
}

/// The first 64 bits of a SHA-256 digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShortHash(u64);

impl ShortHash {
    pub fn from_content(content: impl AsRef<[u8]>) -> Self {
        let digest = Sha256::digest(content);
        Self(u64::from_be_bytes(std::array::from_fn(|index| digest[index])))
    }
}

/// One memory with one content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryVersion {
    #[serde(rename = "id")]
    pub memory_id: String,
    #[serde(rename = "sha")]
    pub hash: ContentHash,
}
