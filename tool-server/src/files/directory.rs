//! An open directory and its entries.
//!
//! An entry is opened by name, relative to the directory's file descriptor, and never through a symlink. A walk that is
//! built on this cannot leave its root, and looks up no path component twice.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, openat, statat};

const LISTING_BUFFER_BYTES: usize = 32 << 10;

pub struct Directory {
    fd: OwnedFd,
    /// Relative to the directory where the walk started, and empty for that directory.
    pub path: PathBuf,
    /// The number of components in `path`.
    pub depth: usize,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub name: CString,
    pub file_type: FileType,
}

/// A file's modification time, since the Unix epoch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModifiedTime {
    seconds: i64,
    nanoseconds: u64,
}

impl Entry {
    pub fn file_name(&self) -> &OsStr {
        OsStr::from_bytes(self.name.to_bytes())
    }

    pub fn is_directory(&self) -> bool {
        self.file_type == FileType::Directory
    }
}

impl Directory {
    /// Opens and lists `relative_path` under `root`, as the start of a walk.
    pub fn open(root: &Dir, relative_path: &Path) -> io::Result<Self> {
        let fd = open_directory_at(root.open_dir(relative_path)?, c".")?;
        Ok(Self { entries: list_entries(&fd)?, fd, path: PathBuf::new(), depth: 0 })
    }

    pub fn open_subdirectory(&self, entry: &Entry) -> io::Result<Self> {
        let fd = open_directory_at(&self.fd, &entry.name)?;
        Ok(Self { entries: list_entries(&fd)?, fd, path: self.path.join(entry.file_name()), depth: self.depth + 1 })
    }

    /// Opens `entry` for reading. It does not follow a symlink, and does not block on a FIFO.
    pub fn open_file(&self, entry: &Entry) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(&self.fd, &*entry.name, flags, Mode::empty())?.into())
    }

    pub fn find_entry(&self, name: &CStr) -> Option<&Entry> {
        self.entries.iter().find(|entry| *entry.name == *name)
    }

    pub fn get_modified_time(&self, entry: &Entry) -> Option<ModifiedTime> {
        let stat = statat(&self.fd, &*entry.name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        Some(ModifiedTime { seconds: stat.st_mtime, nanoseconds: stat.st_mtime_nsec })
    }
}

fn open_directory_at(parent: impl AsFd, name: &CStr) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?)
}

fn list_entries(fd: &OwnedFd) -> io::Result<Vec<Entry>> {
    let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
    let mut listing = RawDir::new(fd, &mut buffer);
    let mut entries = Vec::new();
    while let Some(entry) = listing.next().transpose()? {
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let file_type = match entry.file_type() {
            // Some file systems do not report the type in a directory listing.
            FileType::Unknown => statat(fd, name, AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
            file_type => file_type,
        };
        entries.push(Entry { name: name.to_owned(), file_type });
    }
    Ok(entries)
}
