//! Safe access to a directory that the agent can modify at any time.
//!
//! The runner holds a credential and the agent does not, so no entry that the agent creates may redirect the runner
//! out of the directory (a symlink or hard link) or block it (a FIFO). Every system call therefore names one path
//! component relative to an open directory and does not follow symlinks.
//!
//! `cap-std` is not strict enough. It follows symlinks that stay inside the directory, and such a symlink would let
//! one memory overwrite another.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::paths::is_single_component;

/// The depth limit of a recursive traversal, which bounds its stack and its open file descriptors.
pub const MAX_DEPTH: usize = 128;

/// Read and write permission for the owner only.
pub const PRIVATE_FILE_MODE: u32 = 0o600;

/// All permissions for the owner only: the mode of directories and executable files.
pub const PRIVATE_EXECUTABLE_MODE: u32 = 0o700;

/// Do not follow a symlink, block on a FIFO, acquire a controlling terminal, or leak the descriptor to a child.
const SAFE_OPEN_FLAGS: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// Distinguishes a directory from a later one at the same path. It is stored in state files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryId {
    inode: u64,
    /// Since the Unix epoch. `None` if the file system does not record birth times.
    #[serde(rename = "born")]
    birth_time: Option<Duration>,
}

impl DirectoryId {
    /// Whether both IDs provably refer to one directory. `==` is enough only while the directory is held open:
    /// after that its inode number can be reused, so the birth time is required too.
    pub fn is_provably_same(self, other: Self) -> bool {
        self == other && self.birth_time.is_some()
    }
}

/// An open directory whose methods cannot reach outside it. Each `name` parameter must be one path component.
#[derive(Debug)]
pub struct ConfinedDir(File);

impl ConfinedDir {
    /// Opens a directory whose `path` the user chose and the agent does not control, following symlinks.
    pub fn open_trusted(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into()))
    }

    /// Like [`open_trusted`](Self::open_trusted), but first creates the missing directories of `path`.
    pub fn ensure_trusted(path: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(path)?;
        Self::open_trusted(path)
    }

    /// Opens a direct subdirectory.
    pub fn open_subdir(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        self.open_entry(name, OFlags::DIRECTORY, Mode::empty()).map(Self)
    }

    /// Opens a direct subdirectory, creating it if it is missing.
    pub fn ensure_subdir(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        let name = name.as_ref();
        if let Some(subdir) = none_if_not_found(self.open_subdir(name))? {
            return Ok(subdir);
        }
        match fs::mkdirat(&self.0, name, Mode::from_raw_mode(PRIVATE_EXECUTABLE_MODE)) {
            Ok(()) | Err(Errno::EXIST) => self.open_subdir(name),
            Err(error) => Err(error.into()),
        }
    }

    /// Opens the directory at `relative_path`. The empty path is this directory.
    pub fn open_nested_dir(&self, relative_path: impl AsRef<Path>) -> io::Result<Self> {
        self.traverse_path(relative_path.as_ref(), |directory, name| directory.open_subdir(name))
    }

    /// Opens the directory at `relative_path`, creating the components that are missing.
    pub fn ensure_nested_dir(&self, relative_path: impl AsRef<Path>) -> io::Result<Self> {
        self.traverse_path(relative_path.as_ref(), |directory, name| directory.ensure_subdir(name))
    }

    /// Opens a regular file for reading.
    pub fn open_file(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        require_unshared_regular_file(self.open_entry(name, OFlags::RDONLY, Mode::empty())?)
    }

    /// Opens a regular file for reading and writing, creating it if it is missing.
    pub fn open_or_create_file(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        let mode = Mode::from_raw_mode(PRIVATE_FILE_MODE);
        require_unshared_regular_file(self.open_entry(name, OFlags::RDWR | OFlags::CREATE, mode)?)
    }

    /// Creates a file for writing. Fails if `name` exists.
    pub fn create_new_file(&self, name: impl AsRef<OsStr>, mode: u32) -> io::Result<File> {
        self.open_entry(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::from_raw_mode(mode))
    }

    pub fn create_symlink(&self, name: impl AsRef<OsStr>, target: &Path) -> io::Result<()> {
        Ok(fs::symlinkat(target, &self.0, validate_name(&name)?)?)
    }

    /// Returns the status of an entry. For a symlink, that is the status of the symlink itself.
    pub fn stat(&self, name: impl AsRef<OsStr>) -> io::Result<Stat> {
        Ok(fs::statat(&self.0, validate_name(&name)?, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Like [`stat`](Self::stat), but returns `None` for a missing entry.
    pub fn stat_if_exists(&self, name: impl AsRef<OsStr>) -> io::Result<Option<Stat>> {
        none_if_not_found(self.stat(name))
    }

    /// Whether an entry of any type exists.
    pub fn contains(&self, name: impl AsRef<OsStr>) -> io::Result<bool> {
        Ok(self.stat_if_exists(name)?.is_some())
    }

    /// Iterates over the names of the entries, other than `.` and `..`.
    pub fn list_names(&self) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
        Ok(fs::Dir::read_from(&self.0)?
            .map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()))
            .filter(|name| !matches!(name, Ok(name) if name == "." || name == "..")))
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(self.list_names()?.next().transpose()?.is_none())
    }

    pub fn read_id(&self) -> io::Result<DirectoryId> {
        let metadata = self.0.metadata()?;
        let birth_time = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(DirectoryId { inode: metadata.ino(), birth_time })
    }

    /// Sets this directory's timestamps to the file system's current time, and returns its new status.
    pub fn touch(&self) -> io::Result<Stat> {
        let now = fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        fs::futimens(&self.0, &fs::Timestamps { last_access: now, last_modification: now })?;
        Ok(fs::fstat(&self.0)?)
    }

    /// Sets the modification time of an entry, in seconds since the Unix epoch. A symlink is not followed.
    pub fn set_modified_time(&self, name: impl AsRef<OsStr>, seconds: i64) -> io::Result<()> {
        let times = fs::Timestamps {
            last_access: fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            last_modification: fs::Timespec { tv_sec: seconds, tv_nsec: 0 },
        };
        Ok(fs::utimensat(&self.0, validate_name(&name)?, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Moves the entry `name` to `new_name` in `new_directory`.
    pub fn rename(&self, name: impl AsRef<OsStr>, new_directory: &Self, new_name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(fs::renameat(&self.0, validate_name(&name)?, &new_directory.0, validate_name(&new_name)?)?)
    }

    pub fn remove_file(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, validate_name(&name)?, AtFlags::empty())?)
    }

    pub fn remove_empty_dir(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, validate_name(&name)?, AtFlags::REMOVEDIR)?)
    }

    /// Removes an entry of any type, recursively. Succeeds if `name` does not exist.
    pub fn remove_tree(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        self.remove_tree_to_depth(name.as_ref(), MAX_DEPTH)
    }

    fn remove_tree_to_depth(&self, name: &OsStr, remaining_depth: usize) -> io::Result<()> {
        let Some(stat) = self.stat_if_exists(name)? else {
            return Ok(());
        };
        if !file_type(&stat).is_dir() {
            return self.remove_file(name);
        }
        let remaining_depth = decrement_depth(remaining_depth)?;
        let subdir = self.open_subdir(name)?;
        if stat.st_mode & PRIVATE_EXECUTABLE_MODE != PRIVATE_EXECUTABLE_MODE {
            fs::fchmod(&subdir.0, Mode::from_raw_mode(PRIVATE_EXECUTABLE_MODE))?;
        }
        for entry_name in subdir.list_names()? {
            subdir.remove_tree_to_depth(&entry_name?, remaining_depth)?;
        }
        self.remove_empty_dir(name)
    }

    fn traverse_path(&self, path: &Path, open_component: fn(&Self, &OsStr) -> io::Result<Self>) -> io::Result<Self> {
        let start = Self(self.0.try_clone()?);
        path.components().try_fold(start, |directory, component| open_component(&directory, component.as_os_str()))
    }

    fn open_entry(&self, name: impl AsRef<OsStr>, flags: OFlags, mode: Mode) -> io::Result<File> {
        Ok(fs::openat(&self.0, validate_name(&name)?, flags | SAFE_OPEN_FLAGS, mode)?.into())
    }
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Returns a modification time, in seconds since the Unix epoch, that no later write can give a file. Once a file has
/// it, `stat` detects every write, even one in the same tick of the file system's clock.
pub fn get_backdated_time() -> i64 {
    const MAX_TIMESTAMP_GRANULARITY_SECONDS: i64 = 2;
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64 - MAX_TIMESTAMP_GRANULARITY_SECONDS
}

/// Whether `error` means that the file system has no free block or inode.
pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Maps an [`ErrorKind::NotFound`] error to `Ok(None)`.
pub fn none_if_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Returns the depth that remains after entering a subdirectory, in a traversal that started with [`MAX_DEPTH`].
pub fn decrement_depth(remaining_depth: usize) -> io::Result<usize> {
    let too_deep = || io::Error::other(format!("directories are nested more than {MAX_DEPTH} levels deep"));
    remaining_depth.checked_sub(1).ok_or_else(too_deep)
}

fn validate_name(name: &impl AsRef<OsStr>) -> io::Result<&OsStr> {
    let name = name.as_ref();
    if !is_single_component(name) {
        return Err(io::Error::new(ErrorKind::InvalidInput, format!("{name:?} is not a single path component")));
    }
    Ok(name)
}

/// Rejects a file with a second hard link too, because that link may be outside the directory.
fn require_unshared_regular_file(file: File) -> io::Result<File> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    if metadata.nlink() > 1 {
        return Err(io::Error::other("the file has more than one hard link"));
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_fifos_give_no_access_outside_the_directory() {
        let temp_dir = tempfile::tempdir().unwrap();
        let (inside, outside) = (temp_dir.path().join("inside"), temp_dir.path().join("outside"));
        let directory = ConfinedDir::ensure_trusted(&inside).unwrap();
        std::fs::create_dir(&outside).unwrap();
        let secret = outside.join("secret");
        std::fs::write(&secret, "secret").unwrap();
        symlink(&outside, inside.join("dir_symlink")).unwrap();
        symlink(&secret, inside.join("symlink")).unwrap();
        std::fs::hard_link(&secret, inside.join("hard_link")).unwrap();
        fs::mkfifoat(&directory.0, "fifo", Mode::from_raw_mode(PRIVATE_FILE_MODE)).unwrap();

        for name in ["symlink", "hard_link", "fifo", "dir_symlink/secret", "../outside/secret"] {
            assert!(directory.open_file(name).is_err(), "{name}");
            assert!(directory.open_or_create_file(name).is_err(), "{name}");
            assert!(directory.create_new_file(name, PRIVATE_FILE_MODE).is_err(), "{name}");
        }
        for path in ["dir_symlink", "dir_symlink/new", "..", "/"] {
            assert!(directory.ensure_nested_dir(path).is_err(), "{path}");
        }
        directory.remove_tree("dir_symlink").unwrap();

        assert_eq!(std::fs::read(&secret).unwrap(), b"secret");
        assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 1);
    }
}
