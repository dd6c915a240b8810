//! Selects one session's objects from the cache, and excludes any that do not belong to the session.

use std::{sync::Arc, time::Duration};

use crate::{
    builders::RunInstructions,
    cache::{EnvironmentObjects, PodView, PvcView, Role, SecretView},
    clock::add_saturating,
    crd::{DEFAULT_PROFILE, Phase, SandboxSession, SessionStatus},
};

/// A request to create a PVC takes effect within this time of the end of its run, if it does at all.
pub(super) const DELAYED_CREATION_WINDOW: Duration = Duration::from_secs(60);

/// The objects of one session at one moment.
pub struct Snapshot {
    pub session: SessionObject,
    /// The Pod that `status.pod` names, if it belongs to the session. It may have been deleted recently.
    pub pod: Option<Arc<PodView>>,
    /// The Pod that `status.retiring` names, on the same conditions.
    pub retiring_pod: Option<Arc<PodView>>,
    /// The warm Pod that `status.pod` names, while its Secret is still empty.
    pub reserved_warm_pod: Option<Arc<PodView>>,
    /// The Secret that `status.secret` names, if it belongs to the session or is a warm Pod's empty Secret.
    pub secret: Option<Arc<SecretView>>,
    pub pvc: PvcState,
    /// The PVC in `status.discardedClaim` has yet to be deleted.
    pub has_discarded_pvc: bool,
    /// A PVC of the session that the status does not name, while the status names no usable one.
    pub unlinked_pvc: Option<Arc<PvcView>>,
    /// What is left of the session's runs. It is empty unless the status has to be rebuilt.
    pub orphans: Orphans,
}

#[derive(Default)]
pub struct Orphans {
    /// The Secret of the latest run.
    pub secret: Option<Arc<SecretView>>,
    pub pods: Vec<Arc<PodView>>,
}

impl Orphans {
    fn find(objects: &EnvironmentObjects, session_name: &str) -> Self {
        let secrets = objects.secrets.iter().filter(|secret| secret.session.as_deref() == Some(session_name));
        let secret = secrets.max_by_key(|secret| Some(secret.assignment.as_ref()?.instructions.run)).cloned();
        let pods = objects.pods.iter().filter(|pod| pod.session.as_deref() == Some(session_name));
        Self { secret, pods: pods.cloned().collect() }
    }
}

#[derive(Clone, Default)]
pub enum SessionObject {
    /// The session's first work item has not been stored yet, or the object was deleted between runs.
    #[default]
    Absent,
    Stored(Arc<SandboxSession>),
    /// The object was deleted during a run. This copy lives only in memory, until the run has been shut down.
    DeletedDuringRun(Arc<SandboxSession>),
}

impl SessionObject {
    pub fn as_resource(&self) -> Option<&SandboxSession> {
        match self {
            Self::Absent => None,
            Self::Stored(session) | Self::DeletedDuringRun(session) => Some(session),
        }
    }

    pub fn is_deleted(&self) -> bool {
        matches!(self, Self::DeletedDuringRun(_))
    }

    fn from_cache(objects: &EnvironmentObjects, session_name: &str, previous: Self) -> Self {
        let stored = objects.sessions.get(session_name).filter(|session| session.metadata.deletion_timestamp.is_none());
        match (stored, previous) {
            (Some(session), _) => Self::Stored(session.clone()),
            (None, Self::Stored(session) | Self::DeletedDuringRun(session))
                if session.status.as_ref().is_some_and(|status| status.run.is_some()) =>
            {
                Self::DeletedDuringRun(session)
            }
            (None, _) => Self::Absent,
        }
    }
}

/// The state of the PVC that `status.volumeClaim` names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PvcState {
    Absent,
    /// The PVC of the run's warm Pod, which the `SelfHostedEnvironment` still owns.
    Warm,
    /// This `SandboxSession` created the PVC, which has an owner or lacks an annotation.
    Unadopted,
    /// The PVC is the session's, but this `SandboxSession` has not adopted it: one of the two was restored or rebuilt.
    Restored,
    Adopted,
    Terminating,
    /// The PVC belongs to another session.
    Foreign,
}

impl PvcState {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Warm | Self::Unadopted | Self::Restored | Self::Adopted)
    }
}

impl Snapshot {
    /// `previous` is the `SandboxSession` of the previous snapshot, which stands in for one that has been deleted.
    pub fn capture(objects: &EnvironmentObjects, session_name: &str, previous: SessionObject) -> Self {
        let session = SessionObject::from_cache(objects, session_name, previous);
        let resource = session.as_resource();
        let status = resource.and_then(|resource| resource.status.as_ref());
        let is_this_session = |label: &Option<String>| label.as_deref() == Some(session_name);

        let secret = status
            .and_then(|status| objects.secrets.get(status.secret.as_ref()?))
            .filter(|secret| secret.session.is_none() || is_this_session(&secret.session));
        let pod = status.and_then(|status| objects.pods.get_including_deleted(status.pod.as_ref()?));
        // A warm Pod belongs to the session as soon as its Secret does, and it can be deleted before it is labelled.
        let warm_secret = secret.filter(|secret| pod.is_some_and(|pod| secret.pod_uid.as_ref() == Some(&pod.uid)));
        let is_assigned_warm_pod = warm_secret.is_some_and(|secret| secret.session.is_some());
        let is_reserved_warm_pod = warm_secret.is_some_and(|secret| secret.session.is_none());
        let retiring_pod = status.and_then(|status| status.retiring.as_ref()).and_then(|retiring| {
            let pod = objects.pods.get_including_deleted(&retiring.pod)?;
            let is_retired_warm_pod = pod.role == Role::Warm && retiring.uid.as_ref() == Some(&pod.uid);
            (is_this_session(&pod.session) || is_retired_warm_pod).then_some(pod)
        });
        let pvc = resource.map_or(PvcState::Absent, |resource| get_pvc_state(objects, resource));
        let is_discarded = |pvc: &PvcView| status.is_some_and(|status| is_discarded(pvc, status));
        let session_pvcs = || objects.pvcs.iter_by_session(session_name).filter(|pvc| !pvc.is_terminating);
        let mut unlinked_pvc = session_pvcs()
            .filter(|candidate| !pvc.is_usable() && !is_discarded(candidate))
            .max_by_key(|candidate| candidate.created_at);
        let mut orphans = Orphans::default();
        if status.is_none() && (resource.is_some() || unlinked_pvc.is_some()) {
            orphans = Orphans::find(objects, session_name);
            // A warm Pod can serve before its PVC is adopted, and that PVC can be older than a discarded one.
            let run_pvc = (orphans.secret.as_ref().and_then(|secret| objects.pvcs.get(&secret.name)))
                .filter(|pvc| !pvc.is_terminating && (pvc.session.is_none() || is_this_session(&pvc.session)));
            unlinked_pvc = run_pvc.or(unlinked_pvc);
        }
        Self {
            pod: pod.filter(|pod| is_this_session(&pod.session) || is_assigned_warm_pod).cloned(),
            retiring_pod: retiring_pod.cloned(),
            reserved_warm_pod: pod.filter(|_| is_reserved_warm_pod).cloned(),
            secret: secret.cloned(),
            pvc,
            has_discarded_pvc: session_pvcs().any(|pvc| is_discarded(pvc)),
            unlinked_pvc: unlinked_pvc.cloned(),
            orphans,
            session,
        }
    }

    pub fn get_status(&self) -> Option<&SessionStatus> {
        self.session.as_resource()?.status.as_ref()
    }

    /// Whether a session without a run or a polled work item has to be recovered.
    pub(super) fn needs_recovery(&self) -> bool {
        match (self.session.as_resource(), self.get_status()) {
            (None, _) => self.unlinked_pvc.as_ref().is_some_and(|pvc| pvc.session_id.is_some()),
            (Some(_), None) => true,
            (Some(_), Some(status)) => self.unlinked_pvc.is_some() || lacks_run(status),
        }
    }

    /// Returns the profile of the current run.
    pub fn get_profile(&self) -> &str {
        self.get_status().and_then(|status| status.run.as_ref()).map_or(DEFAULT_PROFILE, |run| &run.profile)
    }

    /// Returns the instructions in the run's Secret, or `None` if that Secret is missing or empty.
    pub(super) fn get_stored_instructions(&self) -> Option<RunInstructions> {
        Some(self.secret.as_ref()?.assignment.as_ref()?.instructions)
    }

    /// Whether an administrator has set the stop annotation to the number of the current run.
    pub(super) fn is_stop_requested(&self) -> bool {
        self.get_status().is_some_and(|status| self.get_stopped_run() == Some(status.runs))
    }

    /// Returns the run number in the stop annotation.
    pub(super) fn get_stopped_run(&self) -> Option<u32> {
        self.session.as_resource()?.get_stopped_run()
    }
}

/// Whether the status has a phase that needs `status.run`, and not that field.
pub(super) fn lacks_run(status: &SessionStatus) -> bool {
    status.run.is_none() && !matches!(status.phase, Phase::Sleeping | Phase::Ended)
}

/// Returns the Secrets that an uncached read must cover. Without a status, only the session's Pods name them.
pub fn list_secrets_to_refresh(
    objects: &EnvironmentObjects,
    session_name: &str,
    status: Option<&SessionStatus>,
) -> Vec<String> {
    match status {
        Some(status) => Vec::from_iter(status.secret.clone()),
        None => Orphans::find(objects, session_name).pods.iter().map(|pod| pod.secret_name.clone()).collect(),
    }
}

fn get_pvc_state(objects: &EnvironmentObjects, session: &SandboxSession) -> PvcState {
    let Some(pvc) = session.status.as_ref().and_then(|status| objects.pvcs.get(status.volume_claim.as_ref()?)) else {
        return PvcState::Absent;
    };
    // A warm Pod's PVC has no session label yet. It belongs to the same session as the Secret with its name.
    let session_name = pvc.session.as_ref().or_else(|| objects.secrets.get(&pvc.name)?.session.as_ref());
    if session_name != session.metadata.name.as_ref() {
        PvcState::Foreign
    } else if pvc.is_terminating {
        PvcState::Terminating
    } else if pvc.session.is_none() {
        PvcState::Warm
    } else if pvc.session_uid != session.metadata.uid {
        PvcState::Restored
    } else if pvc.has_owner || pvc.session_id.is_none() {
        PvcState::Unadopted
    } else {
        PvcState::Adopted
    }
}

/// A later PVC with the name in `status.discardedClaim` was restored from a backup, and is not to be deleted.
fn is_discarded(pvc: &PvcView, status: &SessionStatus) -> bool {
    status.discarded_claim.as_ref() == Some(&pvc.name)
        && status.volume_claim != status.discarded_claim
        && pvc.created_at <= add_saturating(status.since.0, DELAYED_CREATION_WINDOW)
}
