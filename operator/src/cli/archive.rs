//! The tar stream that `cp` transfers.
//!
//! The agent controls every name and file in it, so neither end trusts them. Packing cannot read outside the workspace,
//! and unpacking creates only new directories and regular files under a path that did not exist.

use std::{
    ffi::OsString,
    fs,
    io::{self, BufWriter, Read, Write},
    os::unix::fs::OpenOptionsExt as _,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;
use tar::{EntryType, Header};

use super::output::print_warning;

/// The name of the copied file or directory within the archive. It is the first entry and the parent of all others.
const ROOT_ENTRY: &str = "copy";
const BUFFER_BYTES: usize = 128 << 10;

#[derive(Debug, Default, PartialEq)]
pub struct CopyTotals {
    pub file_count: u64,
    pub byte_count: u64,
}

/// Writes an archive of `path`, which is relative to `root`, to `output`.
///
/// An entry that cannot be read gives a warning at once, and an error after the rest has been written.
pub fn pack_archive(root: &Path, path: &Path, output: impl Write) -> Result<()> {
    let workspace = Dir::open_ambient_dir(root, cap_std::ambient_authority())?;
    let full_path = root.join(path);
    let metadata = workspace.symlink_metadata(path).with_context(|| format!("cannot read {}", full_path.display()))?;
    ensure!(metadata.is_dir() || metadata.is_file(), "{} is a symlink or a special file", full_path.display());

    let mut archive = tar::Builder::new(BufWriter::with_capacity(BUFFER_BYTES, output));
    let mut pending = vec![(path.to_owned(), PathBuf::from(ROOT_ENTRY))];
    let mut unreadable_count = 0;
    while let Some((path, entry_name)) = pending.pop() {
        let mut header = Header::new_gnu();
        match open_source(&workspace, &path, &mut header) {
            Ok(Source::File(reader)) => archive
                .append_data(&mut header, entry_name, reader)
                .with_context(|| format!("cannot copy {}", path.display()))?,
            Ok(Source::Directory { children }) => {
                archive.append_data(&mut header, &entry_name, io::empty())?;
                pending.extend(children.iter().map(|child| (path.join(child), entry_name.join(child))));
            }
            Ok(Source::Unsupported) => {
                print_warning(format!("left out {}: it is a symlink or a special file", path.display()));
            }
            Err(error) => {
                unreadable_count += 1;
                print_warning(format!("cannot read {}: {error}", path.display()));
            }
        }
    }
    archive.into_inner()?.flush()?;
    ensure!(unreadable_count == 0, "files or directories that could not be read: {unreadable_count}");
    Ok(())
}

enum Source {
    File(ExactSizeReader),
    Directory {
        children: Vec<OsString>,
    },
    /// A symlink, FIFO, socket or device.
    Unsupported,
}

/// Opens `path`, and fills in `header` from its metadata.
fn open_source(workspace: &Dir, path: &Path, header: &mut Header) -> io::Result<Source> {
    let path_metadata = workspace.symlink_metadata(path)?;
    header.set_mode(path_metadata.mode() & 0o777);
    header.set_mtime(path_metadata.mtime().try_into().unwrap_or(0));
    header.set_size(0);
    if path_metadata.is_dir() {
        header.set_entry_type(EntryType::Directory);
        let children = workspace.read_dir(path)?.map(|child| Ok(child?.file_name())).collect::<io::Result<_>>()?;
        return Ok(Source::Directory { children });
    }
    if !path_metadata.is_file() {
        return Ok(Source::Unsupported);
    }
    // The agent may have replaced the file with a FIFO since the check above, and opening a FIFO would block.
    let file = workspace.open_with(path, OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32))?;
    let file_metadata = file.metadata()?;
    if !file_metadata.is_file() {
        return Ok(Source::Unsupported);
    }
    header.set_size(file_metadata.len());
    Ok(Source::File(ExactSizeReader(file.take(file_metadata.len()))))
}

/// Reads exactly the size that the entry's header states, or fails. A shorter entry would misalign every later header.
struct ExactSizeReader(io::Take<cap_std::fs::File>);

impl Read for ExactSizeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::Error::other("the file was truncated while it was being read"))
            }
            byte_count => Ok(byte_count),
        }
    }
}

/// Writes the archive's file or directory to `target`, which must not exist.
pub fn unpack_archive(input: impl Read, target: &Path, max_bytes: u64) -> Result<CopyTotals> {
    let mut archive = tar::Archive::new(input);
    let mut totals = CopyTotals::default();
    for (index, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let entry_name = entry.path()?.into_owned();
        let path = resolve_entry_path(&entry_name, index, target).with_context(|| {
            format!("the Pod sent the path {}, which is outside the copy or out of order", entry_name.display())
        })?;
        let result = match entry.header().entry_type() {
            EntryType::Directory => fs::create_dir(&path),
            EntryType::Regular => {
                // A sparse file takes no space in the workspace, but could fill the local disk.
                totals.file_count += 1;
                totals.byte_count = totals.byte_count.saturating_add(entry.size());
                ensure!(
                    totals.byte_count <= max_bytes,
                    "{} would make the copy larger than --max-size ({max_bytes} bytes)",
                    path.display()
                );
                write_file(&mut entry, &path)
            }
            _ => bail!("the Pod sent {}, which is neither a file nor a directory", entry_name.display()),
        };
        result.with_context(|| format!("cannot write {}", path.display()))?;
    }
    // Read the padding after the last entry, so that the sender does not block or fail.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(totals)
}

/// Returns the local path of the entry at `index`, or `None` if its name is not allowed there.
///
/// The first entry must be [`ROOT_ENTRY`]. Creating it fails if `target` exists, which proves that this process created
/// everything below `target` and that no symlink is among it.
fn resolve_entry_path(entry_name: &Path, index: usize, target: &Path) -> Option<PathBuf> {
    let relative = entry_name.strip_prefix(ROOT_ENTRY).ok()?;
    if relative.as_os_str().is_empty() {
        return (index == 0).then(|| target.to_owned());
    }
    let is_descendant = relative.components().all(|component| matches!(component, Component::Normal(_)));
    (index > 0 && is_descendant).then(|| target.join(relative))
}

fn write_file(entry: &mut tar::Entry<impl Read>, path: &Path) -> io::Result<()> {
    let mode = entry.header().mode()? & 0o755 | 0o600;
    let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    if io::copy(entry, &mut file)? < entry.size() {
        return Err(io::Error::other("the stream from the Pod ended before the end of the file"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    const MAX_BYTES: u64 = 100;

    fn copy_through_archive(root: &Path, path: &str, target: &Path) -> Result<CopyTotals> {
        let mut stream = Vec::new();
        pack_archive(root, path.as_ref(), &mut stream)?;
        unpack_archive(&*stream, target, MAX_BYTES)
    }

    /// Builds an archive with unchecked names, which the `tar` crate would refuse to write.
    fn build_raw_archive(entries: &[(&str, EntryType)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, entry_type) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*entry_type);
            header.set_size(0);
            header.set_mode(0o4777);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn files_and_directories_are_copied_and_symlinks_are_not_followed() {
        let temp_dir = tempfile::tempdir().unwrap();
        let (root, target) = (temp_dir.path().join("workspace"), temp_dir.path().join("target"));
        let long_path = Path::new("out").join("long ".repeat(40));
        fs::create_dir_all(root.join(&long_path)).unwrap();
        fs::write(root.join(&long_path).join("é\n.txt"), "result").unwrap();
        fs::write(temp_dir.path().join("secret"), "secret").unwrap();
        symlink(temp_dir.path().join("secret"), root.join("out/absolute")).unwrap();
        symlink("../..", root.join("out/up")).unwrap();

        assert_eq!(copy_through_archive(&root, ".", &target).unwrap(), CopyTotals { file_count: 1, byte_count: 6 });
        assert_eq!(fs::read(target.join(&long_path).join("é\n.txt")).unwrap(), b"result");
        assert_eq!(fs::read_dir(target.join("out")).unwrap().count(), 1);
        for path in ["out/absolute", "out/up/secret", "../secret", "missing"] {
            assert!(copy_through_archive(&root, path, &temp_dir.path().join("other")).is_err(), "{path}");
            assert!(!temp_dir.path().join("other").exists());
        }
    }

    #[test]
    fn an_invalid_archive_writes_nothing_outside_the_target() {
        let (root_entry, file) = (("copy", EntryType::Directory), EntryType::Regular);
        for entries in [
            &[root_entry, ("copy/../escaped", file)][..],
            &[root_entry, ("escaped", file)],
            &[root_entry, ("copy/link", EntryType::Symlink)],
            &[root_entry, ("copy/link", EntryType::Link)],
            &[root_entry, ("copy/twice", file), ("copy/twice", file)],
            &[("copy/before-the-root", file)],
        ] {
            let temp_dir = tempfile::tempdir().unwrap();
            let result = unpack_archive(&*build_raw_archive(entries), &temp_dir.path().join("target"), MAX_BYTES);
            assert!(result.is_err(), "{entries:?}");
            assert!(fs::read_dir(temp_dir.path()).unwrap().all(|entry| entry.unwrap().file_name() == "target"));
        }
    }

    #[test]
    fn no_file_is_overwritten_made_setuid_or_truncated_without_an_error() {
        let temp_dir = tempfile::tempdir().unwrap();
        let (root, target) = (temp_dir.path(), temp_dir.path().join("target"));
        unpack_archive(&*build_raw_archive(&[("copy", EntryType::Regular)]), &target, MAX_BYTES).unwrap();
        assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o7022, 0);

        fs::write(root.join("small"), "new").unwrap();
        assert!(copy_through_archive(root, "small", &target).is_err());
        assert_eq!(fs::read(&target).unwrap(), b"");

        fs::write(root.join("large"), [0; 101]).unwrap();
        assert!(copy_through_archive(root, "large", &root.join("a")).unwrap_err().to_string().contains("--max-size"));

        let mut stream = Vec::new();
        pack_archive(root, "small".as_ref(), &mut stream).unwrap();
        let error = unpack_archive(&stream[..513], &root.join("b"), MAX_BYTES).unwrap_err();
        assert!(format!("{error:#}").contains("ended before the end of the file"));
    }
}
