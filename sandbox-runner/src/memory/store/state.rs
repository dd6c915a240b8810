//! The input of a sync, the states that a store carries from one sync to the next, and their transitions. Nothing here
//! does I/O.

use agents_api::Error;

use crate::memory::activity::{CommandCounts, Shutdown};
use crate::memory::mount::DirectoryIntegrity;
use crate::memory::notes::RestoreCause;
use crate::memory::remote::is_conflict;
use crate::memory::unsaved::UnsavedReason;
use crate::memory::version::ContentHash;

/// Why a sync runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncTrigger {
    /// The initial download. The previous run may have been killed during a command.
    Mount,
    /// A command has ended and its result is waiting, so what failed before is left to a background sync.
    AfterCommand,
    /// The timer fired, or the session became idle or active.
    Background,
    /// The final sync of the run.
    Unmount(Shutdown),
}

/// Whether the baseline can stand in for a listing of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BaselineStatus {
    /// No difference from the store is known, so uploads need no listing.
    Current,
    /// The store is known or suspected to differ, after a conflict or a lost response for example.
    NeedsListing,
}

impl BaselineStatus {
    /// Returns the status after an upload or a delete has failed with `error`.
    pub fn after_failed_change(self, error: &Error) -> Self {
        let may_differ = is_conflict(error) || error.is_transient() || error.may_have_been_processed();
        if may_differ { Self::NeedsListing } else { self }
    }
}

/// Whether the store has been reachable. Only a sync that retries earlier failures can change it to `Succeeded`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastSync {
    /// The run's initial download has not completed.
    Never,
    Succeeded,
    Failed,
}

impl LastSync {
    pub fn after_sync<T, E>(self, trigger: SyncTrigger, result: &Result<T, E>) -> Self {
        match (self, trigger, result) {
            (_, SyncTrigger::Mount, Ok(_)) => Self::Succeeded,
            (Self::Never, ..) => Self::Never,
            (_, _, Err(_)) => Self::Failed,
            // This sync skips what failed before, so its success does not show that the store is available.
            (_, SyncTrigger::AfterCommand, Ok(_)) => self,
            (_, SyncTrigger::Background | SyncTrigger::Unmount(_), Ok(_)) => Self::Succeeded,
        }
    }
}

/// The last failed upload of a file. It applies only while the file has the same content.
pub struct UploadFailure {
    pub content_hash: ContentHash,
    pub reason: UnsavedReason,
}

impl UploadFailure {
    pub fn should_retry(&self, trigger: SyncTrigger) -> bool {
        trigger != SyncTrigger::AfterCommand && !matches!(self.reason, UnsavedReason::UploadRejected(_))
    }
}

/// What the commands around a scan imply about its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanContext {
    /// It shows the result of commands that ran to their end.
    Settled,
    /// It may show the intermediate state of a command.
    InProgress,
    /// It is the first to start after a command was interrupted.
    Interrupted,
}

impl ScanContext {
    /// `before` and `after` are the counts at the start and the end of the scan. `handled_interruption_count` is
    /// `before.interrupted` of the previous scan.
    pub fn classify(
        trigger: SyncTrigger,
        handled_interruption_count: u64,
        before: CommandCounts,
        after: CommandCounts,
    ) -> Self {
        let overlaps_command = before.running > 0 || after.started > before.started;
        match trigger {
            _ if before.interrupted > handled_interruption_count => Self::Interrupted,
            SyncTrigger::Mount | SyncTrigger::Unmount(Shutdown::Unclean) => Self::InProgress,
            SyncTrigger::AfterCommand | SyncTrigger::Background if overlaps_command => Self::InProgress,
            SyncTrigger::AfterCommand | SyncTrigger::Background | SyncTrigger::Unmount(Shutdown::Clean) => {
                Self::Settled
            }
        }
    }
}

/// How many of a store's files a scan finds newly missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingExtent {
    SomeFiles,
    /// Two or more, and no file is left.
    AllFiles,
}

/// What happens to the memories of newly missing files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingFileAction {
    /// A later scan decides.
    Wait,
    Restore(RestoreCause),
    MarkDeleted,
}

pub fn choose_missing_file_action(
    integrity: DirectoryIntegrity,
    context: ScanContext,
    extent: MissingExtent,
) -> MissingFileAction {
    match (integrity, context, extent) {
        (DirectoryIntegrity::Repaired, ..) => MissingFileAction::Restore(RestoreCause::DirectoryDamaged),
        (_, ScanContext::Interrupted, _) => MissingFileAction::Restore(RestoreCause::CommandInterrupted),
        (_, ScanContext::InProgress, _) => MissingFileAction::Wait,
        (_, ScanContext::Settled, MissingExtent::AllFiles) => MissingFileAction::Restore(RestoreCause::AllFilesRemoved),
        (_, ScanContext::Settled, MissingExtent::SomeFiles) => MissingFileAction::MarkDeleted,
    }
}

#[cfg(test)]
mod tests {
    use super::SyncTrigger::{AfterCommand, Background, Mount, Unmount};
    use super::*;

    const TRIGGERS: [SyncTrigger; 5] =
        [Mount, AfterCommand, Background, Unmount(Shutdown::Clean), Unmount(Shutdown::Unclean)];

    #[test]
    fn last_sync_changes_for_every_state_trigger_and_result() {
        use LastSync::{Failed, Never, Succeeded};
        // The state and the result, then the expected state for each of `TRIGGERS`.
        let cases = [
            (Never, Ok(()), [Succeeded, Never, Never, Never, Never]),
            (Never, Err(()), [Never; 5]),
            (Succeeded, Ok(()), [Succeeded; 5]),
            (Succeeded, Err(()), [Failed; 5]),
            (Failed, Ok(()), [Succeeded, Failed, Succeeded, Succeeded, Succeeded]),
            (Failed, Err(()), [Failed; 5]),
        ];
        for case @ (state, result, expected) in cases {
            assert_eq!(TRIGGERS.map(|trigger| state.after_sync(trigger, &result)), expected, "{case:?}");
        }
    }

    #[test]
    fn baseline_needs_a_listing_unless_a_change_was_certainly_rejected() {
        use BaselineStatus::{Current, NeedsListing};
        let cases = [
            (Error::from_body(400, ""), Current),
            (Error::from_body(403, ""), Current),
            (Error::from_body(409, ""), NeedsListing),
            (Error::from_body(412, ""), NeedsListing),
            (Error::from_body(429, ""), NeedsListing),
            (Error::from_body(503, ""), NeedsListing),
            (Error::Timeout, NeedsListing),
            (Error::ResponseTooLarge(1), NeedsListing),
        ];
        for (error, expected) in cases {
            assert_eq!(Current.after_failed_change(&error), expected, "{error}");
            assert_eq!(NeedsListing.after_failed_change(&error), NeedsListing, "{error}");
        }
    }

    #[test]
    fn scan_is_settled_only_if_no_command_overlaps_it() {
        use ScanContext::{InProgress, Interrupted, Settled};
        let overlapping = [InProgress, InProgress, InProgress, Settled, InProgress];
        // The started, running and interrupted commands before and after the scan, with one interruption handled, then
        // the expected context for each of `TRIGGERS`.
        let cases = [
            ((2, 0, 1), (2, 0, 1), [InProgress, Settled, Settled, Settled, InProgress]),
            ((2, 1, 1), (2, 1, 1), overlapping),
            ((2, 1, 1), (2, 0, 1), overlapping),
            ((2, 1, 1), (2, 0, 2), overlapping),
            ((2, 0, 1), (3, 0, 1), overlapping),
            ((2, 0, 2), (2, 0, 2), [Interrupted; 5]),
        ];
        let to_counts = |(started, running, interrupted)| CommandCounts { started, running, interrupted };
        for case @ (before, after, expected) in cases {
            let classify = |trigger| ScanContext::classify(trigger, 1, to_counts(before), to_counts(after));
            assert_eq!(TRIGGERS.map(classify), expected, "{case:?}");
        }
    }

    #[test]
    fn chooses_the_action_for_missing_files_in_every_situation() {
        use DirectoryIntegrity::{Intact, Repaired};
        use MissingFileAction::{MarkDeleted, Restore, Wait};
        use RestoreCause::{AllFilesRemoved, CommandInterrupted, DirectoryDamaged};
        use ScanContext::{InProgress, Interrupted, Settled};
        // The directory and the context, then the expected action if some files and if all files are missing.
        let cases = [
            (Intact, Settled, [MarkDeleted, Restore(AllFilesRemoved)]),
            (Intact, InProgress, [Wait; 2]),
            (Intact, Interrupted, [Restore(CommandInterrupted); 2]),
            (Repaired, Settled, [Restore(DirectoryDamaged); 2]),
            (Repaired, InProgress, [Restore(DirectoryDamaged); 2]),
            (Repaired, Interrupted, [Restore(DirectoryDamaged); 2]),
        ];
        for case @ (integrity, context, expected) in cases {
            let extents = [MissingExtent::SomeFiles, MissingExtent::AllFiles];
            let actions = extents.map(|extent| choose_missing_file_action(integrity, context, extent));
            assert_eq!(actions, expected, "{case:?}");
        }
    }
}
