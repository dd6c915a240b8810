//! Why a run ended.

use agents_api::Error;
use runner_protocol::Outcome;

/// Why a run ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExitReason {
    /// The reason, for programs to match on.
    pub outcome: Outcome,
    /// A human-readable explanation of `outcome`.
    pub message: String,
    /// The worker's configuration or input is at fault. `sandbox-runner run` then exits with code 1.
    pub is_error: bool,
}

impl ExitReason {
    pub(crate) fn new(outcome: Outcome, message: impl Into<String>) -> Self {
        Self { outcome, message: message.into(), is_error: false }
    }

    pub(crate) fn error(outcome: Outcome, message: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::new(outcome, message) }
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self::error(Outcome::Failed, message)
    }

    pub(super) fn session_ended() -> Self {
        Self::new(Outcome::SessionOver, "the session is terminated, archived or deleted")
    }

    /// Classifies a failed read of the session or its events. Returns `None` if the read should be retried.
    pub(super) fn from_read_error(error: &Error, session_id: &str) -> Option<Self> {
        if error.is_transient() || error.status() == Some(409) {
            return None;
        }
        let outcome = if error.is_session_not_found(session_id) {
            Outcome::SessionOver
        } else if error.is_unauthorized() {
            Outcome::TokenRefused
        } else {
            Outcome::Failed
        };
        Some(Self::error(outcome, format!("cannot read session {session_id}: {error}")))
    }
}
