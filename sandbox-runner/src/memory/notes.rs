//! The notes that are appended to tool results, to tell the agent about sync events and unsaved files.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fmt;
use std::path::{Path, PathBuf};

use super::unsaved::{UnsavedFile, UnsavedReason, escape_path};
use super::validation::InvalidMemoryFile;

/// The line limit of each section of a note. The remaining lines appear in later notes.
const MAX_SECTION_LINES: usize = 10;
/// How many restored files a note names. It gives the count of the others.
const MAX_NAMED_FILES: usize = 10;

/// Something that the sync did, or failed to do, to a path. The agent is told once.
#[derive(Debug, PartialEq)]
pub enum SyncEvent {
    /// The store cannot be mounted.
    NotMounted { cause: String },
    /// The store is mounted, after [`NotMounted`](Self::NotMounted).
    Mounted,
    /// Files that were at the mount path were moved to `new_path`.
    ForeignFilesMoved { store_id: String, new_path: PathBuf },
    /// The directory or its marker file was recreated.
    DirectoryRepaired,
    /// The files at `paths`, which are relative to the store, were removed and are downloaded again.
    FilesRestored { paths: Vec<String>, cause: RestoreCause },
    /// The store has a memory whose path, relative to the store, cannot be a file's.
    MemorySkipped { path: String, reason: InvalidMemoryFile },
    /// An `edit` call applied to a version that the agent has not seen.
    UnseenVersionEdited,
    /// A `write` or `edit` call replaced a version that could not be downloaded, which is kept at `copy_path`.
    RemoteVersionCopied { copy_path: PathBuf },
    /// The local version of a file was moved to a conflict copy.
    Conflict(ConflictAdvice),
    /// A change in the store could not be applied to the file.
    FileOutdated { cause: String },
}

impl fmt::Display for SyncEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotMounted { cause } => write!(
                formatter,
                "this memory store cannot be mounted, so it may be incomplete and nothing written to it is saved. \
                 A later note will say if that changes. Cause: {cause}"
            ),
            Self::Mounted => formatter.write_str("this memory store is now mounted"),
            Self::ForeignFilesMoved { store_id, new_path } => write!(
                formatter,
                "the mount path held files that are not from memory store {}; moved them to {}",
                store_id.escape_debug(),
                escape_path(new_path)
            ),
            Self::DirectoryRepaired => {
                formatter.write_str("the directory or its marker file was damaged and has been restored")
            }
            Self::FilesRestored { paths, cause } => {
                write!(formatter, "restored {:?}", &paths[..paths.len().min(MAX_NAMED_FILES)])?;
                if paths.len() > MAX_NAMED_FILES {
                    write!(formatter, " and {} more", paths.len() - MAX_NAMED_FILES)?;
                }
                write!(formatter, ", because {cause}")
            }
            Self::MemorySkipped { path, reason } => {
                write!(formatter, "the memory {path:?} is in the store but has no file, because {reason}")
            }
            Self::UnseenVersionEdited => formatter.write_str(
                "another session changed this memory since you last read it. \
                 Your edit was applied to that version, so the file has both changes",
            ),
            Self::RemoteVersionCopied { copy_path } => write!(
                formatter,
                "conflict: another session changed this memory, and the file now has your version. \
                 Theirs is kept as {}. Merge what you need from it, then delete it",
                escape_path(copy_path)
            ),
            Self::Conflict(advice) => advice.fmt(formatter),
            Self::FileOutdated { cause } => {
                write!(formatter, "out of date, because the file cannot be written: {cause}")
            }
        }
    }
}

/// Why removing a file did not delete its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestoreCause {
    AllFilesRemoved,
    CommandInterrupted,
    DirectoryDamaged,
    UnseenChange,
}

impl fmt::Display for RestoreCause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::AllFilesRemoved => {
                "removing all files of a store at once is treated as an accident and undone. \
                 To empty the store, leave one file and remove it in a later command"
            }
            Self::CommandInterrupted => {
                "a command that may have been moving files was interrupted. To delete a memory, remove its file again"
            }
            Self::DirectoryDamaged => {
                "the directory or its marker file was removed too. To delete a memory, remove only its file"
            }
            Self::UnseenChange => {
                "another session made a change that you have not read. To delete or empty a memory, read it first"
            }
        })
    }
}

/// Tells the agent where its version of a conflicting file is, and what to do with it.
#[derive(Debug, PartialEq)]
pub struct ConflictAdvice {
    /// The absolute path of the conflict copy.
    pub copy_path: PathBuf,
}

impl fmt::Display for ConflictAdvice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "conflict: another session changed this memory, and the file now has that version. \
             Yours is kept as {}. Read the file, merge what you need from your copy, then delete the copy",
            escape_path(&self.copy_path)
        )
    }
}

/// A [`SyncEvent`] and the absolute path that it concerns.
#[derive(Debug, PartialEq)]
pub struct PathEvent {
    pub path: PathBuf,
    pub event: SyncEvent,
}

impl fmt::Display for PathEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", escape_path(&self.path), self.event)
    }
}

/// Whether a note lists the files whose reason is [`UnsavedReason::UploadPending`].
#[derive(Clone, Copy, PartialEq)]
pub enum PendingUploads {
    /// The call waited for its uploads, so one that is still pending is late.
    Include,
    Omit,
}

/// The content of future notes, for all stores of a session.
#[derive(Default)]
pub struct NoteQueue {
    events: VecDeque<PathEvent>,
    unsaved_by_mount_path: BTreeMap<PathBuf, Vec<UnsavedFile>>,
    /// The report keys of the unsaved files that an earlier note listed.
    reported_files: HashSet<UnsavedFile>,
}

impl NoteQueue {
    /// Queues `event`, unless an equal one is queued.
    pub fn push_event(&mut self, event: PathEvent) {
        if !self.events.contains(&event) {
            self.events.push_back(event);
        }
    }

    /// Replaces the unsaved files of the store at `mount_path`.
    pub fn set_unsaved_files(&mut self, mount_path: &Path, files: Vec<UnsavedFile>) {
        // Forget the files that are no longer unsaved, so that they are reported again if they fail again.
        let unsaved_paths: HashSet<_> = files.iter().map(|file| &file.path).collect();
        self.reported_files.retain(|file| !file.path.starts_with(mount_path) || unsaved_paths.contains(&file.path));
        self.unsaved_by_mount_path.insert(mount_path.to_owned(), files);
    }

    pub fn mark_saved(&mut self, absolute_path: &Path) {
        for files in self.unsaved_by_mount_path.values_mut() {
            files.retain(|file| file.path != absolute_path);
        }
    }

    /// Formats the next note and marks its lines as reported. Returns `None` if there is nothing to report.
    pub fn take_note(&mut self, pending_uploads: PendingUploads) -> Option<String> {
        let sections = [self.take_event_section(), self.take_unsaved_section(pending_uploads)];
        sections.into_iter().flatten().reduce(|note, section| format!("{note}\n{section}"))
    }

    fn take_event_section(&mut self) -> Option<String> {
        let event_count = self.events.len();
        format_section("Memory sync:", self.events.drain(..event_count.min(MAX_SECTION_LINES)), event_count)
    }

    fn take_unsaved_section(&mut self, pending_uploads: PendingUploads) -> Option<String> {
        let unreported_files: Vec<_> = self
            .unsaved_by_mount_path
            .values()
            .flatten()
            .filter(|file| pending_uploads == PendingUploads::Include || file.reason != UnsavedReason::UploadPending)
            .filter(|file| !self.reported_files.contains(&file.to_report_key()))
            .collect();
        let listed_files = unreported_files.iter().copied().take(MAX_SECTION_LINES);
        self.reported_files.extend(listed_files.clone().map(UnsavedFile::to_report_key));
        let heading = "These memory files are not saved, so other sessions will not see them:";
        format_section(heading, listed_files, unreported_files.len())
    }
}

/// `lines` are the first [`MAX_SECTION_LINES`] of `total_count` lines. Returns `None` if `total_count` is zero.
fn format_section(heading: &str, lines: impl Iterator<Item = impl fmt::Display>, total_count: usize) -> Option<String> {
    if total_count == 0 {
        return None;
    }
    let lines: String = lines.map(|line| format!("\n{line}")).collect();
    Some(match total_count.saturating_sub(MAX_SECTION_LINES) {
        0 => format!("[{heading}{lines}]"),
        omitted_count => format!("[{heading}{lines}\nand {omitted_count} more, which later results will list]"),
    })
}
