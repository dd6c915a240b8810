//! Resolves a path, and decides whether a file tool may access it.
//!
//! Symlinks are resolved here so that the rules apply to their targets. The result is then opened relative to the
//! root's file descriptor, so a symlink that is created in between cannot escape the root either.
//!
//! If `/` is a root, as in a Pod, the container is the boundary: a symlink may lead anywhere, and the root that
//! contains its target decides whether it is writable.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::{env, io};

use cap_std::fs::{Dir, Metadata, OpenOptions, OpenOptionsExt};
use rustix::io::Errno;
use tool_protocol::Root;
use tool_protocol::paths::{normalize_path, validate_path};

/// The limit of Linux.
const MAX_SYMLINKS: usize = 40;
/// The spellings of the home directory that are expanded at the start of a path.
const HOME_PREFIXES: [&str; 3] = ["~", "$HOME", "${HOME}"];

/// Why a valid path is refused. It is the payload of an [`io::Error`].
#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error("path leads outside the root")]
    OutsideRoot,
    #[error("path leads outside the root (absolute symlink)")]
    AbsoluteSymlink,
    #[error("HOME is not an absolute path, so the home directory is unknown")]
    UnknownHome,
    #[error("the tool server's own process is private")]
    OwnProcess,
    #[error("not a regular file")]
    NotRegularFile,
    #[error("not a regular file, but a directory")]
    Directory,
}

impl From<AccessError> for io::Error {
    fn from(error: AccessError) -> Self {
        Self::other(error)
    }
}

/// The directories that the file tools may access.
pub struct Roots {
    workdir: PathBuf,
    /// Sorted by precedence: the innermost first, and at equal depth the read-only one first.
    roots: Vec<Root>,
    /// `/` is a root.
    is_unconfined: bool,
}

/// A path inside a root, with every symlink resolved. It need not exist.
pub struct ResolvedPath {
    pub root: Dir,
    /// Relative to `root`. It is `.` for the root itself.
    pub relative_path: PathBuf,
    /// The absolute path as the agent names it, with symlinks unresolved.
    pub display_path: PathBuf,
    /// The absolute path with symlinks resolved.
    pub real_path: PathBuf,
    pub read_only: bool,
}

impl Roots {
    /// Adds `workdir` as a writable root, and `overflow_directory` as a read-only one, to `roots`.
    pub fn new(workdir: &Path, mut roots: Vec<Root>, overflow_directory: &Path) -> Self {
        let file_system_root = Path::new("/");
        roots.push(Root { path: workdir.into(), target: workdir.into(), read_only: false });
        roots.push(Root { path: overflow_directory.into(), target: overflow_directory.into(), read_only: true });
        // Each root is also accessible by its canonical path, which is what `pwd -P` and `realpath` print.
        let with_canonical_paths = roots.into_iter().flat_map(|root| {
            let target = fs::canonicalize(&root.target).unwrap_or(root.target);
            [&root.path, &target].map(|path| Root {
                path: normalize_path(file_system_root, path),
                target: target.clone(),
                read_only: root.read_only,
            })
        });
        let mut roots: Vec<_> = with_canonical_paths.collect();
        roots.sort_by_key(|root| Reverse((root.path.components().count(), root.read_only)));
        let is_unconfined = roots.iter().any(|root| root.path == file_system_root);
        Self { workdir: normalize_path(file_system_root, workdir), roots, is_unconfined }
    }

    pub fn workdir(&self) -> &Path {
        &self.workdir
    }

    /// Lists the paths of the roots, sorted.
    pub fn list_paths(&self) -> BTreeSet<&Path> {
        self.roots.iter().map(|root| root.path.as_path()).collect()
    }

    /// Fails if `path` is invalid, or if it or a symlink in it leads outside its root.
    pub fn resolve_path(&self, path: &str) -> io::Result<ResolvedPath> {
        validate_path(path).map_err(io::Error::other)?;
        let display_path = normalize_path(&self.workdir, expand_home(path)?);
        let (root, path_in_root) = self.find_root(&display_path)?;
        let (base, unresolved) = if self.is_unconfined {
            (Path::new("/"), root.target.join(path_in_root))
        } else {
            (root.target.as_path(), path_in_root.to_owned())
        };
        let mut resolver = SymlinkResolver { base, resolved: PathBuf::new(), symlink_count: 0 };
        resolver.append_path(&unresolved)?;
        let mut relative_path = resolver.resolved;
        let real_path = normalize_path(base, &relative_path);
        if is_own_process_directory(&real_path) {
            return Err(AccessError::OwnProcess.into());
        }
        // A symlink may lead into a read-only root.
        let read_only = root.read_only || self.find_root(&real_path)?.0.read_only;
        if relative_path.as_os_str().is_empty() {
            relative_path.push(".");
        }
        let root = Dir::open_ambient_dir(base, cap_std::ambient_authority())?;
        Ok(ResolvedPath { root, relative_path, display_path, real_path, read_only })
    }

    /// Returns the innermost root that contains `path`, and `path` relative to that root.
    fn find_root<'a>(&self, path: &'a Path) -> Result<(&Root, &'a Path), AccessError> {
        self.roots
            .iter()
            .find_map(|root| Some((root, path.strip_prefix(&root.path).ok()?)))
            .ok_or(AccessError::OutsideRoot)
    }
}

/// If `path` starts with one of [`HOME_PREFIXES`], returns the rest of it.
pub fn strip_home_prefix(path: &str) -> Option<&Path> {
    HOME_PREFIXES.iter().find_map(|prefix| Path::new(path).strip_prefix(prefix).ok())
}

fn expand_home(path: &str) -> Result<PathBuf, AccessError> {
    let Some(path_in_home) = strip_home_prefix(path) else { return Ok(path.into()) };
    let home = env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute());
    Ok(home.ok_or(AccessError::UnknownHome)?.join(path_in_home))
}

/// Whether `path` is in the `/proc` directory of one of this process's threads. Commands cannot read the memory and the
/// environment there, and this process must not read them on their behalf.
pub fn is_own_process_directory(path: &Path) -> bool {
    let name = path.strip_prefix("/proc").ok().and_then(|path| path.iter().next());
    name.is_some_and(|name| Path::new("/proc/self/task").join(name).exists())
}

struct SymlinkResolver<'a> {
    /// The directory that no symlink may lead out of.
    base: &'a Path,
    /// Relative to `base`.
    resolved: PathBuf,
    symlink_count: usize,
}

impl SymlinkResolver<'_> {
    /// Appends `path` to `resolved`, and replaces each symlink with its target.
    fn append_path(&mut self, path: &Path) -> io::Result<()> {
        let is_unconfined = self.base == Path::new("/");
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir if self.resolved.pop() || is_unconfined => {}
                Component::ParentDir => return Err(AccessError::OutsideRoot.into()),
                Component::RootDir if is_unconfined => self.resolved.clear(),
                Component::RootDir | Component::Prefix(_) => return Err(AccessError::AbsoluteSymlink.into()),
                Component::Normal(name) => {
                    self.resolved.push(name);
                    // Any error is taken to mean that this is not a symlink. Opening the path reports other errors.
                    if let Ok(target) = fs::read_link(self.base.join(&self.resolved)) {
                        self.symlink_count += 1;
                        if self.symlink_count > MAX_SYMLINKS {
                            return Err(Errno::LOOP.into());
                        }
                        self.resolved.pop();
                        self.append_path(&target)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl ResolvedPath {
    /// Opens a regular file for reading. Returns the file and its size.
    pub fn open_regular_file(&self) -> io::Result<(File, u64)> {
        // The type is checked first, because opening a device or a FIFO has side effects.
        let size = self.get_regular_file_metadata()?.len();
        let file =
            self.root.open_with(&self.relative_path, OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK))?;
        Ok((file.into_std(), size))
    }

    /// Fails if the path is not a regular file.
    pub fn get_regular_file_metadata(&self) -> io::Result<Metadata> {
        let metadata = self.root.metadata(&self.relative_path)?;
        if metadata.is_file() {
            Ok(metadata)
        } else if metadata.is_dir() {
            Err(AccessError::Directory.into())
        } else {
            Err(AccessError::NotRegularFile.into())
        }
    }
}
