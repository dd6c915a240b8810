//! The error of a failed Kubernetes request. It keeps the verb, the object and the status code.

use std::{borrow::Cow, fmt, time::Duration};

use kube::{Resource, core::Status};

/// A Kubernetes request that failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{request} {failure}")]
pub struct RequestError {
    pub request: Box<Request>,
    pub failure: Failure,
}

/// Identifies a Kubernetes request in an error message.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    verb: Verb,
    kind: Cow<'static, str>,
    /// Empty for a cluster-scoped object.
    namespace: String,
    /// Empty for a list request.
    name: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    List,
    Create,
    DryRun,
    Replace,
    Patch,
    PatchStatus,
    Delete,
}

/// How a request failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("failed with HTTP {code}: {message}")]
    Response { kind: ErrorKind, code: u16, message: String },
    #[error("timed out after {0:?}")]
    Timeout(Duration),
    #[error("failed: {0}")]
    Transport(String),
}

/// Classifies a failure by what the caller can conclude from it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    NotFound,
    AlreadyExists,
    /// A `resourceVersion` or UID precondition did not hold.
    Conflict,
    /// A ResourceQuota rejected the object.
    QuotaExceeded,
    /// Validation, admission or RBAC rejected the request.
    Denied,
    /// The request may or may not have taken effect.
    Indeterminate,
}

impl RequestError {
    pub fn kind(&self) -> ErrorKind {
        match self.failure {
            Failure::Response { kind, .. } => kind,
            Failure::Timeout(_) | Failure::Transport(_) => ErrorKind::Indeterminate,
        }
    }

    /// Whether the request was based on a state of the object that is no longer current.
    pub fn is_stale(&self) -> bool {
        matches!(self.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists | ErrorKind::Conflict)
    }

    /// The failure without the request. A status message uses it when the object's name is random, so that a
    /// repeated failure does not change the status.
    pub fn detail(&self) -> String {
        match &self.failure {
            Failure::Response { message, .. } => message.clone(),
            failure => format!("{} {} {failure}", self.request.verb, self.request.kind),
        }
    }
}

impl Request {
    pub fn new<K: Resource<DynamicType = ()>>(verb: Verb, namespace: &str, name: &str) -> Self {
        Self { verb, kind: K::kind(&()), namespace: namespace.into(), name: name.into() }
    }

    pub fn into_error(self, failure: Failure) -> RequestError {
        RequestError { request: Box::new(self), failure }
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Response { kind: classify_status(&status), code: status.code, message: status.message }
            }
            error => Self::Transport(error.to_string()),
        }
    }
}

fn classify_status(status: &Status) -> ErrorKind {
    match status.code {
        _ if status.is_not_found() => ErrorKind::NotFound,
        _ if status.is_already_exists() => ErrorKind::AlreadyExists,
        _ if status.is_conflict() => ErrorKind::Conflict,
        // The quota admission plugin has no reason or cause of its own, so only its message identifies it.
        403 if status.message.contains("exceeded quota") => ErrorKind::QuotaExceeded,
        400 | 403 | 422 => ErrorKind::Denied,
        _ => ErrorKind::Indeterminate,
    }
}

impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { verb, kind, namespace, name } = self;
        let separator = if namespace.is_empty() || name.is_empty() { "" } else { "/" };
        write!(formatter, "{verb} {kind} {namespace}{separator}{name}")
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Create => "create",
            Self::DryRun => "dry-run create",
            Self::Replace => "replace",
            Self::Patch => "patch",
            Self::PatchStatus => "patch status of",
            Self::Delete => "delete",
        })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1::Pod, storage::v1::StorageClass};

    use super::*;

    fn build_error(code: u16, reason: &str, message: &str) -> RequestError {
        let status = Status::failure(message, reason).with_code(code).boxed();
        Request::new::<Pod>(Verb::Create, "agents", "run-1").into_error(kube::Error::Api(status).into())
    }

    #[test]
    fn message_names_the_verb_the_object_and_the_status_code() {
        let conflict = build_error(409, "Conflict", "the object has been modified");
        assert_eq!(conflict.to_string(), "create Pod agents/run-1 failed with HTTP 409: the object has been modified");
        let timeout =
            Request::new::<StorageClass>(Verb::Get, "", "fast").into_error(Failure::Timeout(Duration::from_secs(8)));
        assert_eq!(timeout.to_string(), "get StorageClass fast timed out after 8s");
    }

    #[test]
    fn responses_are_classified_by_reason_and_code() {
        for (code, reason, message, expected) in [
            (404, "NotFound", "", ErrorKind::NotFound),
            (409, "AlreadyExists", "", ErrorKind::AlreadyExists),
            (409, "Conflict", "", ErrorKind::Conflict),
            (403, "Forbidden", "pods \"a\" is forbidden: exceeded quota: team", ErrorKind::QuotaExceeded),
            (403, "Forbidden", "violates PodSecurity", ErrorKind::Denied),
            (422, "Invalid", "", ErrorKind::Denied),
            (500, "InternalError", "", ErrorKind::Indeterminate),
        ] {
            assert_eq!(build_error(code, reason, message).kind(), expected, "{code} {reason}");
        }
    }
}
