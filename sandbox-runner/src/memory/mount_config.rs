//! The paths that one store uses on disk.

use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use agents_api::{Access, MemoryStore};
use runner_protocol::paths::MEMORY_DIRECTORY;
use tool_protocol::Root;

use super::error::MountError;
use super::options::MemoryOptions;
use super::version::ContentHash;
use crate::fs::confined_dir::ConfinedDir;
use crate::fs::paths::{file_name_for_id, is_single_component};

/// The validated paths of one store. Computing them does no I/O.
#[derive(Clone, Debug)]
pub struct MountConfig {
    pub store_id: String,
    /// `root.path` is the mount path. `root.target` is the directory that holds the files.
    pub root: Root,
    pub baseline_path: PathBuf,
    /// The hashes of the files, for the next run's first scan.
    pub hash_cache_path: PathBuf,
    /// The record of what this session's agent has seen.
    pub seen_path: PathBuf,
    state_dir: PathBuf,
    workdir: PathBuf,
}

impl MountConfig {
    pub fn new(store: &MemoryStore, options: &MemoryOptions) -> Result<Self, MountError> {
        let store_id = &store.memory_store_id;
        let read_only = store.access == Access::ReadOnly;
        let path = match &store.mount_path {
            Some(path) => PathBuf::from(path),
            None => {
                let name = store.name.as_ref().filter(|name| is_single_component(name));
                options.workdir.join("memory").join(name.unwrap_or(store_id))
            }
        };
        if !path.is_absolute() || path.components().any(|component| component == Component::ParentDir) {
            return Err(MountError::InvalidMountPath { path });
        }
        if options.workdir.starts_with(&path) || options.state_dir.starts_with(&path) {
            return Err(MountError::ContainsRunnerDirectory { path });
        }
        let path: PathBuf = path.components().collect();
        let mount_key = compute_mount_key(store_id, store.access, &path);
        let target = match &options.read_only_store_dir {
            Some(directory) if read_only => directory.join(&mount_key),
            _ => path.clone(),
        };
        Ok(Self {
            store_id: store_id.clone(),
            root: Root { path, target, read_only },
            baseline_path: build_baseline_path(&options.state_dir, &mount_key),
            hash_cache_path: options.state_dir.join(format!("memory/{mount_key}.hashes.json")),
            seen_path: options
                .state_dir
                .join(format!("seen/{}.{mount_key}.jsonl", file_name_for_id(&options.session_id))),
            state_dir: options.state_dir.clone(),
            workdir: options.workdir.clone(),
        })
    }

    pub fn mount_path(&self) -> &Path {
        &self.root.path
    }

    pub fn access(&self) -> Access {
        if self.root.read_only { Access::ReadOnly } else { Access::ReadWrite }
    }

    /// Returns where the baseline is of a mount of `store_id` with `access` at this mount path.
    pub fn get_baseline_path(&self, store_id: &str, access: Access) -> PathBuf {
        build_baseline_path(&self.state_dir, &compute_mount_key(store_id, access, self.mount_path()))
    }

    /// Whether the mount path is a symlink to a directory in `read_only_store_dir`.
    pub fn is_symlinked(&self) -> bool {
        self.root.target != self.root.path
    }

    /// Creates and canonicalizes the prefix of `path` that the user controls, once for the whole run. That prefix is
    /// the workdir or [`MEMORY_DIRECTORY`] if `path` is below one of them, and otherwise the parent of `path`.
    pub fn resolve_mount_point(&self, path: &Path) -> io::Result<ResolvedMountPoint> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        let (trusted_prefix, relative_parent) = [&self.workdir, Path::new(MEMORY_DIRECTORY)]
            .into_iter()
            .find_map(|prefix| Some((prefix, parent.strip_prefix(prefix).ok()?)))
            .unwrap_or((parent, Path::new("")));
        std::fs::create_dir_all(trusted_prefix)?;
        Ok(ResolvedMountPoint {
            trusted_prefix: trusted_prefix.canonicalize()?,
            relative_parent: relative_parent.to_owned(),
            name: name.to_string_lossy().into_owned(),
        })
    }

    /// Wraps the error of a file operation at the mount path.
    pub fn wrap_io_error(&self, cause: io::Error) -> MountError {
        MountError::Directory { path: self.root.path.clone(), cause }
    }
}

/// Later runs find the state files and the read-only directory by this key, so its input must not change.
fn compute_mount_key(store_id: &str, access: Access, mount_path: &Path) -> String {
    let read_only = access == Access::ReadOnly;
    ContentHash::from_content(format!("{store_id}\n{read_only}\n{}", mount_path.display())).as_short_hex().to_owned()
}

fn build_baseline_path(state_dir: &Path, mount_key: &str) -> PathBuf {
    state_dir.join(format!("memory/{mount_key}.jsonl"))
}

/// The path `trusted_prefix/relative_parent/name`. It holds no open directory, so it stays usable after the agent
/// removes the parent.
#[derive(Clone, Debug)]
pub struct ResolvedMountPoint {
    /// A canonical path.
    trusted_prefix: PathBuf,
    /// The agent can replace these components, so they are opened without following symlinks.
    relative_parent: PathBuf,
    pub name: String,
}

impl ResolvedMountPoint {
    /// Opens the directory that contains `name`, recreating it if necessary.
    pub fn open_parent(&self) -> io::Result<ConfinedDir> {
        let prefix = &self.trusted_prefix;
        let prefix_dir = ConfinedDir::ensure_trusted(prefix)?;
        if prefix.canonicalize()? != *prefix {
            return Err(io::Error::other(format!("a component of {prefix:?} was replaced by a symlink")));
        }
        prefix_dir.ensure_nested_dir(&self.relative_parent)
    }
}
