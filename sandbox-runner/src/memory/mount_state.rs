//! Whether a store is mounted. One that is not affects no other store and no tool, and is retried.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::error::MountError;
use super::notes::SyncEvent;
use super::unsaved::escape_path;

#[derive(Clone, Debug)]
pub enum MountState {
    /// The first attempt has not finished.
    Pending,
    Mounted,
    /// The last attempt failed with this error.
    Unavailable(Arc<MountError>),
}

/// When a failed mount is attempted again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryTrigger {
    /// The cause is fixed for the whole run.
    Never,
    Timer,
    /// A command can remove the cause, for example by freeing disk space.
    TimerOrCommand,
}

impl MountState {
    /// Applies the `result` of an attempt. Returns the event to tell the agent, if the store's availability changed.
    pub fn apply_attempt(&mut self, result: Result<(), MountError>) -> Option<SyncEvent> {
        let (next_state, event) = match (&*self, result) {
            (Self::Mounted, _) | (Self::Pending, Ok(())) => (Self::Mounted, None),
            (Self::Unavailable(_), Ok(())) => (Self::Mounted, Some(SyncEvent::Mounted)),
            (Self::Unavailable(_), Err(error)) => (Self::Unavailable(Arc::new(error)), None),
            (Self::Pending, Err(error)) => {
                let event = SyncEvent::NotMounted { cause: error.to_string() };
                (Self::Unavailable(Arc::new(error)), Some(event))
            }
        };
        *self = next_state;
        event
    }

    /// Returns `None` unless the store is unavailable.
    pub fn get_retry_trigger(&self) -> Option<RetryTrigger> {
        let Self::Unavailable(error) = self else {
            return None;
        };
        Some(match **error {
            MountError::InvalidMountPath { .. }
            | MountError::ContainsRunnerDirectory { .. }
            | MountError::OverlappingMountPaths { .. }
            | MountError::MissingSessionsToken => RetryTrigger::Never,
            MountError::LockTimeout { .. } | MountError::Download { .. } => RetryTrigger::Timer,
            MountError::Occupied { .. } | MountError::Directory { .. } | MountError::Baseline { .. } => {
                RetryTrigger::TimerOrCommand
            }
        })
    }
}

/// A memory store of the session that is not mounted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UnavailableStore {
    /// The path at which the agent expects the store.
    pub mount_path: PathBuf,
    /// The error of the last attempt to mount it.
    pub cause: Arc<MountError>,
}

impl fmt::Display for UnavailableStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the memory store at {} cannot be mounted: {}", escape_path(&self.mount_path), self.cause)
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    fn build_disk_error() -> MountError {
        MountError::Directory { path: "/m".into(), cause: ErrorKind::StorageFull.into() }
    }

    #[test]
    fn agent_is_told_once_of_each_change_in_availability() {
        let unavailable = MountState::Unavailable(Arc::new(MountError::MissingSessionsToken));
        let not_mounted = SyncEvent::NotMounted { cause: build_disk_error().to_string() };
        // The state and the attempt's result, then the expected retry trigger (`None` if mounted) and event.
        let cases = [
            (MountState::Pending, Ok(()), None, None),
            (MountState::Pending, Err(build_disk_error()), Some(RetryTrigger::TimerOrCommand), Some(not_mounted)),
            (unavailable.clone(), Ok(()), None, Some(SyncEvent::Mounted)),
            (unavailable, Err(build_disk_error()), Some(RetryTrigger::TimerOrCommand), None),
            (MountState::Mounted, Ok(()), None, None),
            (MountState::Mounted, Err(build_disk_error()), None, None),
        ];
        for (index, (mut state, result, expected_trigger, expected_event)) in cases.into_iter().enumerate() {
            assert_eq!(state.apply_attempt(result), expected_event, "case {index}");
            assert_eq!(state.get_retry_trigger(), expected_trigger, "case {index}");
            assert_eq!(matches!(state, MountState::Mounted), expected_trigger.is_none(), "case {index}");
        }
    }
}
