//! The work Secret, through which a runner receives its assignment.

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;
use runner_protocol::{Assignment, paths::ASSIGNMENT_FILE_NAME};
use secrecy::SecretString;

use super::metadata::{Owner, build_metadata};
use crate::crd::{Run, SandboxSession, SelfHostedEnvironment, SessionStatus, annotation};

/// A Secret's type is immutable, so nobody can turn an unrelated Secret into a work Secret by changing its labels.
pub const WORK_SECRET_TYPE: &str = "sandbox-operator.dev/work";
const WORKSPACE_EXPIRED_NOTICE: &str =
    "Your earlier files in /workspace and the home directory are gone: they expired, were purged or were ephemeral.";
/// If there are both notices, this one is the second.
const EVICTION_NOTICE_PREFIX: &str = "Kubernetes evicted the previous sandbox:";

/// What an assignment tells the runner, apart from which work item to serve.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RunInstructions {
    /// The number of the run within the session, counted from 1.
    pub run: u32,
    /// An earlier runner did not exit cleanly, so tool calls that are already open must not be executed.
    pub open_calls_may_have_started: bool,
    /// The agent must be told that its earlier files were deleted.
    pub workspace_expired: bool,
    /// The agent must be told about `status.eviction`.
    pub was_evicted: bool,
    /// The runner must exit as soon as the turn ends, without waiting for `spec.maxIdle`.
    pub release_when_idle: bool,
}

impl From<&Assignment> for RunInstructions {
    fn from(assignment: &Assignment) -> Self {
        let notice = assignment.notice.as_deref();
        Self {
            run: assignment.run,
            open_calls_may_have_started: assignment.open_calls_may_have_started,
            workspace_expired: notice.is_some_and(|notice| !notice.starts_with(EVICTION_NOTICE_PREFIX)),
            was_evicted: notice.is_some_and(|notice| notice.contains(EVICTION_NOTICE_PREFIX)),
            release_when_idle: assignment.release_when_idle,
        }
    }
}

/// The arguments of [`build_work_secret`].
pub struct WorkSecretParams<'a> {
    pub session: &'a SandboxSession,
    pub run: &'a Run,
    /// The name of the Secret.
    pub name: &'a str,
    /// The work item's `secret`, as the poll returned it.
    pub work_secret: SecretString,
    /// The headers of the poll that returned `work_secret`.
    pub custom_headers: Option<SecretString>,
    pub instructions: RunInstructions,
    /// The `resourceVersion` of the Secret that this one replaces. It makes the write conditional, which prevents two
    /// sessions from adopting the same warm Pod.
    pub resource_version: Option<&'a str>,
    /// The [`annotation::POD_UID`] of the Secret that this one replaces.
    pub warm_pod_uid: Option<&'a str>,
}

/// Builds the empty Secret of a warm Pod. It holds the Pod's UID, which proves that the operator created that Pod.
pub fn build_warm_secret(environment: &SelfHostedEnvironment, name: &str, pod_uid: &str) -> Secret {
    build_empty_secret(Owner::Environment(environment), &environment.spec.environment_id, name, Some(pod_uid))
}

/// Builds the Secret that holds a run's [`Assignment`].
pub fn build_work_secret(params: WorkSecretParams) -> Secret {
    let WorkSecretParams {
        session,
        run,
        name,
        work_secret,
        custom_headers,
        instructions,
        resource_version,
        warm_pod_uid,
    } = params;
    let assignment = Assignment {
        environment_id: session.spec.environment_id.clone(),
        work_id: run.work_id.clone(),
        session_id: session.spec.session_id.clone(),
        secret: work_secret,
        custom_headers,
        run: instructions.run,
        open_calls_may_have_started: instructions.open_calls_may_have_started,
        release_when_idle: instructions.release_when_idle,
        notice: build_notice(instructions, session.status.as_ref()),
    };
    let json = serde_json::to_vec(&assignment).expect("an Assignment serializes to JSON");

    let mut secret = build_empty_secret(Owner::Session(session), &session.spec.environment_id, name, warm_pod_uid);
    secret.metadata.resource_version = resource_version.map(String::from);
    secret.annotations_mut().insert(annotation::BASE_URL.into(), run.base_url.clone());
    secret.data = Some(BTreeMap::from([(ASSIGNMENT_FILE_NAME.into(), ByteString(json))]));
    secret
}

fn build_notice(instructions: RunInstructions, status: Option<&SessionStatus>) -> Option<String> {
    let expiry = instructions.workspace_expired.then(|| WORKSPACE_EXPIRED_NOTICE.to_owned());
    let eviction = instructions.was_evicted.then(|| build_eviction_notice(status));
    expiry.into_iter().chain(eviction).reduce(|first, second| format!("{first} {second}"))
}

/// The kubelet's message has the resource and its limit.
fn build_eviction_notice(status: Option<&SessionStatus>) -> String {
    let message = status.and_then(|status| status.eviction.as_deref()).unwrap_or_default();
    let advice = if status.is_some_and(|status| status.volume_claim.is_some()) {
        "/tmp and /var/tmp count as ephemeral storage, and are empty again. /workspace and the home directory do not \
         count and were kept, so put large files there. `df -h /workspace` shows the free space."
    } else {
        "/tmp, /var/tmp, /workspace and the home directory all count as ephemeral storage, so delete the large files \
         that you no longer need."
    };
    format!("{EVICTION_NOTICE_PREFIX} {message} {advice}")
}

fn build_empty_secret(owner: Owner, environment_id: &str, name: &str, warm_pod_uid: Option<&str>) -> Secret {
    let mut metadata = build_metadata(owner, environment_id, name);
    metadata.annotations = warm_pod_uid.map(|uid| BTreeMap::from([(annotation::POD_UID.into(), uid.into())]));
    Secret { metadata, type_: Some(WORK_SECRET_TYPE.into()), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::json;

    use super::*;

    /// Otherwise the operator would rewrite the Secret forever.
    #[test]
    fn the_instructions_can_be_read_from_each_combination_of_notices() {
        let eviction = Some("The limit is 5Gi.".into());
        let status = SessionStatus { eviction, ..SessionStatus::new_sleeping(Timestamp::UNIX_EPOCH) };
        for (workspace_expired, was_evicted) in [(false, false), (false, true), (true, false), (true, true)] {
            let instructions = RunInstructions { workspace_expired, was_evicted, ..Default::default() };
            let notice = build_notice(instructions, Some(&status));
            assert_eq!(notice.as_ref().is_some_and(|notice| notice.contains("5Gi")), was_evicted);
            let assignment =
                json!({"environmentId": "", "workId": "", "sessionId": "", "secret": "", "notice": notice});
            assert_eq!(RunInstructions::from(&serde_json::from_value::<Assignment>(assignment).unwrap()), instructions);
        }
    }
}
