//! Decides which Pods and Secrets a crash or a delayed write has left behind.
//!
//! An object whose `SandboxSession` does not exist is not a leftover. Kubernetes deletes what a deleted
//! `SandboxSession` owned, and the operator must not delete a foreign object that merely has its labels.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    cache::{EnvironmentObjects, PodView, Role, SecretView},
    clock::add_saturating,
    crd::SessionStatus,
};

/// A newer Secret may belong to a step that is still in progress.
const MIN_SECRET_AGE: Duration = Duration::from_secs(20);

pub fn is_leftover_secret(objects: &EnvironmentObjects, secret: &SecretView, now: Timestamp) -> bool {
    now >= add_saturating(secret.created_at, MIN_SECRET_AGE)
        && find_status(objects, secret.session.as_deref())
            .is_some_and(|status| status.secret.as_ref() != Some(&secret.name))
}

pub fn is_leftover_pod(objects: &EnvironmentObjects, pod: &PodView) -> bool {
    let is_referenced = |status: &SessionStatus| {
        status.pod.as_ref() == Some(&pod.name)
            // A session without a run has no task that would delete its retiring Pod.
            || status.run.as_ref().and(status.retiring.as_ref()).is_some_and(|retiring| retiring.pod == pod.name)
    };
    pod.role == Role::Session
        && pod.deletion.is_none()
        && find_status(objects, pod.session.as_deref()).is_some_and(|status| !is_referenced(status))
}

fn find_status<'a>(objects: &'a EnvironmentObjects, session_name: Option<&str>) -> Option<&'a SessionStatus> {
    objects.sessions.get(session_name?)?.status.as_ref()
}
