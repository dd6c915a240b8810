//! The `write` and `edit` tools. They replace the file with a rename where they can, so that the change is atomic.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use cap_std::fs::{MetadataExt, OpenOptions, OpenOptionsExt, Permissions, PermissionsExt};
use rustix::fs::{Access, AtFlags, accessat};
use tool_protocol::{FileChange, MAX_EDIT_BYTES, ToolOutput};

use super::error::{FileToolError, IoResultExt};
use super::roots::{ResolvedPath, Roots};
use crate::output::append_note;

/// The umask applies to it, as it does to a redirection in bash.
const NEW_FILE_MODE: u32 = 0o666;
/// The mode of an existing file's replacement until it is complete.
const PRIVATE_FILE_MODE: u32 = 0o600;

pub fn apply_change(roots: &Roots, change: &FileChange) -> Result<ToolOutput, FileToolError> {
    let path = change.file_path();
    let resolved = roots.resolve_path(path).with_path(path)?;
    if resolved.read_only {
        return Err(FileToolError::ReadOnlyRoot { path: path.to_owned(), workdir: roots.workdir().to_owned() });
    }
    let old_content = if change.is_edit() { Some(read_for_edit(&resolved).with_path(path)?) } else { None };
    let applied = change.apply(old_content.as_deref())?;
    let split_link_count = write_file(&resolved, &applied.content).with_path(path)?;
    let mut message = applied.message;
    if split_link_count > 0 {
        let note = format!(
            "The file had {split_link_count} other hard link(s). \
             They keep the old content, and are no longer linked to it."
        );
        append_note(&mut message, note);
    }
    Ok(ToolOutput::text(message))
}

/// Reads at most one byte more than [`MAX_EDIT_BYTES`], which is enough to reject a larger file.
fn read_for_edit(resolved: &ResolvedPath) -> io::Result<Vec<u8>> {
    let (file, size) = resolved.open_regular_file()?;
    let read_limit = MAX_EDIT_BYTES as u64 + 1;
    let mut content = Vec::with_capacity(size.min(read_limit) as usize + 1);
    file.take(read_limit).read_to_end(&mut content)?;
    Ok(content)
}

/// Creates the file and its missing parent directories, or changes a file that bash could write. Returns the number of
/// hard links that keep the old content.
fn write_file(resolved: &ResolvedPath, content: &[u8]) -> io::Result<u64> {
    let ResolvedPath { root, relative_path, .. } = resolved;
    let metadata = match resolved.get_regular_file_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            root.create_dir_all(get_parent(resolved))?;
            return replace_file(resolved, content, None).map(|()| 0);
        }
        result => result?,
    };
    // A rename would ignore the file's own mode.
    accessat(root, relative_path, Access::WRITE_OK, AtFlags::empty())?;
    match replace_file(resolved, content, Some(metadata.mode() & 0o777)) {
        Ok(()) => Ok(metadata.nlink().saturating_sub(1)),
        // The directory is not writable, or the file is a mount point.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::ResourceBusy
            ) =>
        {
            let mut options = OpenOptions::new();
            options.write(true).truncate(true).custom_flags(libc::O_NONBLOCK);
            root.open_with(relative_path, &options)?.write_all(content).map(|()| 0)
        }
        Err(error) => Err(error),
    }
}

/// `mode` is that of the existing file, if there is one.
fn replace_file(resolved: &ResolvedPath, content: &[u8], mode: Option<u32>) -> io::Result<()> {
    let ResolvedPath { root, relative_path, .. } = resolved;
    let temporary_path = get_parent(resolved).join(format!(".tool-{:016x}.tmp", fastrand::u64(..)));
    let initial_mode = if mode.is_some() { PRIVATE_FILE_MODE } else { NEW_FILE_MODE };
    let mut file =
        root.open_with(&temporary_path, OpenOptions::new().write(true).create_new(true).mode(initial_mode))?;
    file.write_all(content)
        .and_then(|()| mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode))))
        .and_then(|()| root.rename(&temporary_path, root, relative_path))
        .inspect_err(|_| drop(root.remove_file(&temporary_path)))
}

fn get_parent(resolved: &ResolvedPath) -> &Path {
    resolved.relative_path.parent().unwrap_or(Path::new(""))
}
