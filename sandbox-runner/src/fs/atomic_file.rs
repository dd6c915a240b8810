//! Atomic replacement of a file: write a temporary file beside it, then rename that over it.
//!
//! A reader sees either the old content or the new, even if the runner is killed. Nothing is flushed to disk, so
//! this gives no guarantee across a power failure.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::Stat;

use super::confined_dir::{ConfinedDir, PRIVATE_FILE_MODE, file_type, get_backdated_time};
use super::paths::generate_temporary_name;

/// The new content of a file, written but not yet visible. Dropping it without [`commit`](Self::commit) leaves the
/// target unchanged and removes the temporary file.
#[must_use]
pub struct AtomicFile<'a> {
    directory: &'a ConfinedDir,
    target_name: &'a OsStr,
    /// `None` once the temporary file has been renamed.
    temporary_name: Option<String>,
}

/// The permission bits of an [`AtomicFile`].
#[derive(Clone, Copy)]
pub enum FileMode {
    /// These bits.
    Fixed(u32),
    /// The bits of the target if it is a regular file, and otherwise 0600.
    SameAsTarget,
}

impl<'a> AtomicFile<'a> {
    /// Writes `content` to a temporary file in `directory` and closes it. It is closed before the rename because
    /// executing a file that is open for writing fails with `ETXTBSY`.
    pub fn write(
        directory: &'a ConfinedDir,
        target_name: &'a (impl AsRef<OsStr> + ?Sized),
        mut content: impl Read,
        mode: FileMode,
    ) -> io::Result<Self> {
        let temporary_name = generate_temporary_name();
        let mut file = directory.create_new_file(&temporary_name, PRIVATE_FILE_MODE)?;
        let atomic_file = Self { directory, target_name: target_name.as_ref(), temporary_name: Some(temporary_name) };
        io::copy(&mut content, &mut file)?;
        atomic_file.apply_mode(&file, mode)?;
        Ok(atomic_file)
    }

    /// Renames the temporary file over the target.
    pub fn commit(mut self) -> io::Result<()> {
        if let Some(temporary_name) = &self.temporary_name {
            self.directory.rename(temporary_name, self.directory, self.target_name)?;
        }
        self.temporary_name = None;
        Ok(())
    }

    /// Commits the file with a modification time from [`get_backdated_time`]. Returns the file's status, unless the time
    /// cannot be set or something has written the file since.
    pub fn commit_backdated(self) -> io::Result<Option<Stat>> {
        let (directory, target_name, seconds) = (self.directory, self.target_name, get_backdated_time());
        if let Some(temporary_name) = &self.temporary_name {
            let _ = directory.set_modified_time(temporary_name, seconds);
        }
        self.commit()?;
        Ok(directory.stat(target_name).ok().filter(|stat| (stat.st_mtime, stat.st_mtime_nsec) == (seconds, 0)))
    }

    fn apply_mode(&self, file: &File, mode: FileMode) -> io::Result<()> {
        let bits = match mode {
            FileMode::Fixed(bits) => bits,
            FileMode::SameAsTarget => match self.directory.stat_if_exists(self.target_name)? {
                Some(stat) if file_type(&stat).is_file() => stat.st_mode & 0o777,
                _ => PRIVATE_FILE_MODE,
            },
        };
        // The file was created with this mode, and some network file systems do not support `chmod`.
        if bits == PRIVATE_FILE_MODE {
            return Ok(());
        }
        file.set_permissions(Permissions::from_mode(bits))
    }
}

impl Drop for AtomicFile<'_> {
    fn drop(&mut self) {
        if let Some(temporary_name) = &self.temporary_name {
            let _ = self.directory.remove_file(temporary_name);
        }
    }
}

/// Atomically replaces the file at `path`. Its directory must exist, and must not be writable by the agent.
pub fn replace_file(path: &Path, content: impl Read, mode: u32) -> io::Result<()> {
    let Some((parent, file_name)) = path.parent().zip(path.file_name()) else {
        return Err(io::Error::new(ErrorKind::InvalidInput, format!("path {path:?} has no file name")));
    };
    // The parent of a bare file name is the empty path, which cannot be opened.
    let directory = ConfinedDir::open_trusted(&Path::new(".").join(parent))?;
    AtomicFile::write(&directory, file_name, content, FileMode::Fixed(mode))?.commit()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn uncommitted_file_is_removed() {
        let temp_dir = tempfile::tempdir().unwrap();
        let directory = ConfinedDir::open_trusted(temp_dir.path()).unwrap();
        let atomic_file = AtomicFile::write(&directory, "a", b"new".as_slice(), FileMode::SameAsTarget).unwrap();
        assert!(!directory.contains("a").unwrap());
        drop(atomic_file);
        assert!(directory.is_empty().unwrap());
    }

    #[test]
    fn failed_commit_removes_the_temporary_file() {
        let temp_dir = tempfile::tempdir().unwrap();
        let target = temp_dir.path().join("a");
        fs::create_dir(&target).unwrap();
        assert!(replace_file(&target, b"new".as_slice(), PRIVATE_FILE_MODE).is_err());
        assert_eq!(fs::read_dir(&temp_dir).unwrap().count(), 1);
    }

    #[test]
    fn replace_file_sets_content_and_mode() {
        let temp_dir = tempfile::tempdir().unwrap();
        let target = temp_dir.path().join("a");
        for (content, mode) in [("first", 0o755), ("second", 0o600)] {
            replace_file(&target, content.as_bytes(), mode).unwrap();
            assert_eq!(fs::read_to_string(&target).unwrap(), content);
            assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, mode);
        }
    }

    #[test]
    fn replacing_a_link_does_not_modify_the_linked_file() {
        let temp_dir = tempfile::tempdir().unwrap();
        let (inside, secret) = (temp_dir.path().join("inside"), temp_dir.path().join("secret"));
        let directory = ConfinedDir::ensure_trusted(&inside).unwrap();
        fs::write(&secret, "secret").unwrap();
        symlink(&secret, inside.join("symlink")).unwrap();
        fs::hard_link(&secret, inside.join("hard_link")).unwrap();

        for name in ["symlink", "hard_link"] {
            AtomicFile::write(&directory, name, b"new".as_slice(), FileMode::SameAsTarget).unwrap().commit().unwrap();
        }
        assert_eq!(fs::read(&secret).unwrap(), b"secret");
    }
}
