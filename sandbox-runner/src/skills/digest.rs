//! The digests of an installed skill. They are stored in the manifest, so the bytes that are hashed must not change.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::Stat;
use sha2::{Digest, Sha256};

use super::archive::MAX_UNPACKED_BYTES;
use crate::fs::confined_dir::{ConfinedDir, MAX_DEPTH, decrement_depth, file_type};

const READ_BUFFER_BYTES: usize = 64 << 10;
const OWNER_EXECUTE_BIT: u32 = 0o100;

/// Returns the SHA-256, in hex, of every path, execute bit and byte in `directory`. Fails on anything that no archive
/// can contain, such as a link or more than [`MAX_UNPACKED_BYTES`].
pub fn hash_directory(directory: &ConfinedDir) -> io::Result<String> {
    hash_tree(directory, FileIdentity::Content)
}

/// Like [`hash_directory`], but hashes each file's inode and timestamps instead of reading it. Fails if a file's
/// modification time is not a whole second, as the backdated time of an unpacked file is.
pub fn hash_metadata(directory: &ConfinedDir) -> io::Result<String> {
    hash_tree(directory, FileIdentity::Metadata)
}

fn hash_tree(directory: &ConfinedDir, identity: FileIdentity) -> io::Result<String> {
    let (hasher, buffer) = (Sha256::new(), vec![0; READ_BUFFER_BYTES]);
    let mut tree_hasher = TreeHasher { identity, hasher, remaining_bytes: MAX_UNPACKED_BYTES, buffer };
    tree_hasher.hash_entries(directory, MAX_DEPTH)?;
    Ok(hex::encode(tree_hasher.hasher.finalize()))
}

#[derive(Clone, Copy, PartialEq)]
enum FileIdentity {
    Content,
    Metadata,
}

struct TreeHasher {
    identity: FileIdentity,
    hasher: Sha256,
    remaining_bytes: u64,
    buffer: Vec<u8>,
}

impl TreeHasher {
    fn hash_entries(&mut self, directory: &ConfinedDir, remaining_depth: usize) -> io::Result<()> {
        let remaining_depth = decrement_depth(remaining_depth)?;
        let mut names = directory.list_names()?.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        for name in names {
            let stat = directory.stat(&name)?;
            self.hasher.update(name.as_bytes());
            if file_type(&stat).is_dir() {
                self.hasher.update(b"/");
                self.hash_entries(&directory.open_subdir(&name)?, remaining_depth)?;
                self.hasher.update(b"/");
            } else {
                self.hash_file(directory, &name, &stat)?;
            }
        }
        Ok(())
    }

    fn hash_file(&mut self, directory: &ConfinedDir, name: &OsStr, stat: &Stat) -> io::Result<()> {
        let size = stat.st_size as u64;
        self.remaining_bytes = self.remaining_bytes.checked_sub(size).ok_or(ErrorKind::FileTooLarge)?;
        self.hasher.update([0, u8::from(stat.st_mode & OWNER_EXECUTE_BIT != 0)]);
        self.hasher.update(size.to_le_bytes());
        if self.identity == FileIdentity::Metadata {
            self.hasher.update(format!("{} {} {}.{}", stat.st_ino, stat.st_mtime, stat.st_ctime, stat.st_ctime_nsec));
            return if stat.st_mtime_nsec == 0 { Ok(()) } else { Err(io::Error::other("the file is not backdated")) };
        }
        let mut file = directory.open_file(name)?.take(size);
        while let byte_count @ 1.. = file.read(&mut self.buffer)? {
            self.hasher.update(&self.buffer[..byte_count]);
        }
        Ok(())
    }
}
