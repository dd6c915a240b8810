//! The error of a failed action.

use std::time::Duration;

use crate::{
    controllers::session::state_machine::{ActionFailure, Credential},
    error::{ErrorKind, RequestError},
};

#[derive(Debug, thiserror::Error)]
pub enum ActionError {
    #[error(transparent)]
    Kubernetes(#[from] RequestError),
    #[error(transparent)]
    Api(#[from] agents_api::Error),
    /// No request was sent, because the snapshot or the environment lacks the named value.
    #[error("{0} is missing")]
    MissingValue(&'static str),
    #[error("no API client is available for the credential {0:?}")]
    MissingCredential(Credential),
}

impl ActionError {
    /// Whether the error only means that another writer came first, which is routine.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Kubernetes(error) if error.is_stale())
    }

    pub fn to_failure(&self) -> ActionFailure {
        match self {
            Self::Kubernetes(error) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::AlreadyExists | ErrorKind::Conflict => ActionFailure::StaleObservation,
                ErrorKind::QuotaExceeded => ActionFailure::QuotaExceeded(error.detail()),
                ErrorKind::Denied => ActionFailure::Denied(error.detail()),
                ErrorKind::Indeterminate => ActionFailure::Indeterminate { retry_after: Duration::ZERO },
            },
            Self::Api(error) => error.into(),
            // An uncached read may supply the value, or lead to another decision.
            Self::MissingValue(_) => ActionFailure::StaleObservation,
            Self::MissingCredential(_) => ActionFailure::Unauthorized,
        }
    }
}

/// Unwraps a value that an action needs. `name` identifies the value in the error.
pub fn require_value<T>(value: Option<T>, name: &'static str) -> Result<T, ActionError> {
    value.ok_or(ActionError::MissingValue(name))
}
