//! Resolves and creates the directories that [`ToolOptions`] names.

use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};
use std::{env, fs, io};

use rustix::fs::{Access, access};
use tool_protocol::Root;

use super::error::SetupError;
use super::options::ToolOptions;
use crate::fs::state_dir::create_private_dir;

/// The workdir and the state directory. Both paths are absolute and exist.
#[derive(Clone, Debug)]
pub(crate) struct Directories {
    pub workdir: PathBuf,
    pub state_dir: PathBuf,
}

impl Directories {
    pub fn create(options: &ToolOptions) -> Result<Self, SetupError> {
        let workdir = fs::create_dir_all(&options.workdir)
            .and_then(|()| make_absolute(&options.workdir))
            .map_err(|error| SetupError::Workdir { path: options.workdir.clone(), cause: error.into() })?;
        let state_dir = match &options.state_dir {
            Some(path) => create_private_dir(path)
                .and_then(|()| make_absolute(path))
                .map_err(|error| SetupError::StateDir { path: path.clone(), cause: error.into() })?,
            None => create_default_state_dir(&workdir)?,
        };
        Ok(Self { workdir, state_dir })
    }
}

/// Returns `allowed_roots` and `read_only_roots` as the tool server takes them. They need not exist.
pub(super) fn resolve_roots(options: &ToolOptions) -> impl Iterator<Item = Root> {
    let resolve_root = |path: &PathBuf| {
        let path = make_absolute(path).unwrap_or_else(|_| path.clone());
        Root { target: path.clone(), path, read_only: false }
    };
    let read_only_roots = options.read_only_roots.iter().map(resolve_root).map(|root| Root { read_only: true, ..root });
    options.allowed_roots.iter().map(resolve_root).chain(read_only_roots)
}

/// Resolves symlinks only if `path` contains `..`, because the agent refers to a directory by its configured path.
fn make_absolute(path: &Path) -> io::Result<PathBuf> {
    if path.components().any(|component| component == Component::ParentDir) {
        fs::canonicalize(path)
    } else {
        path::absolute(path)
    }
}

/// Creates the first conventional location that this user owns and can write to, preferring those outside `workdir`.
fn create_default_state_dir(workdir: &Path) -> Result<PathBuf, SetupError> {
    let uid = rustix::process::geteuid().as_raw();
    let join_variable = |variable, relative_path| Some(PathBuf::from(env::var_os(variable)?).join(relative_path));
    let candidates = [
        join_variable("XDG_STATE_HOME", "sandbox-runner"),
        join_variable("HOME", ".local/state/sandbox-runner"),
        Some(env::temp_dir().join(format!("sandbox-runner-{uid}"))),
    ];
    let mut candidates: Vec<_> = candidates.into_iter().flatten().filter(|path| path.is_absolute()).collect();
    candidates.sort_by_key(|path| path.starts_with(workdir));
    let state_dir = candidates.iter().find(|path| {
        create_private_dir(path).is_ok()
            && fs::symlink_metadata(path).is_ok_and(|metadata| metadata.uid() == uid)
            && access(*path, Access::WRITE_OK).is_ok()
    });
    state_dir.cloned().ok_or(SetupError::NoDefaultStateDir { candidates })
}
