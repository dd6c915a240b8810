//! The list of the skill directories that the runner installed in one workdir.
//!
//! It is a JSON file in the state directory, so that a skill's directory holds only the skill's own files.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::fs::confined_dir::{DirectoryId, none_if_not_found};
use crate::fs::state_dir::write_state_file;

const FORMAT_VERSION: u32 = 1;

/// A skill at a version that is known to exist.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResolvedSkill {
    pub skill_id: String,
    pub version_id: String,
    pub name: String,
}

/// One installed directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct ManifestEntry {
    pub skill: ResolvedSkill,
    #[serde(rename = "identity")]
    pub directory_id: DirectoryId,
    /// The result of `digest::hash_directory` after unpacking.
    pub digest: String,
    /// The result of `digest::hash_metadata` after unpacking. While it matches, no file needs to be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata_digest: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    /// By directory name.
    #[serde(rename = "folders")]
    pub directories: BTreeMap<String, ManifestEntry>,
}

impl Manifest {
    /// Returns an empty manifest if the file is missing, invalid or of another version.
    pub fn load(path: &Path) -> Self {
        std::fs::read(path)
            .ok()
            .and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok())
            .filter(|manifest| manifest.version == FORMAT_VERSION)
            .unwrap_or(Self { version: FORMAT_VERSION, directories: BTreeMap::new() })
    }

    /// Writes the file, or removes it if the manifest is empty.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        if self.directories.is_empty() {
            return none_if_not_found(std::fs::remove_file(path)).map(drop);
        }
        write_state_file(path, &serde_json::to_vec(self)?)
    }
}

/// Each workdir has its own manifest, because several can share one `state_dir`.
pub fn get_manifest_path(workdir: &Path, state_dir: &Path) -> PathBuf {
    let workdir_key = hex::encode(&Sha256::digest(workdir.as_os_str().as_bytes())[..8]);
    state_dir.join(format!("skills/{workdir_key}.json"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change this text: it is the format of the first release.
    const FORMAT_1: &str = concat!(
        r#"{"version":1,"folders":{"pdf":{"skill":{"skill_id":"skill_1","version_id":"2","name":"pdf"},"#,
        r#""identity":{"inode":7,"born":{"secs":1,"nanos":2}},"digest":"01"}}}"#
    );

    #[test]
    fn format_1_is_loaded_and_saved_unchanged() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, FORMAT_1).unwrap();
        Manifest::load(file.path()).save(file.path()).unwrap();
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), FORMAT_1);
    }
}
