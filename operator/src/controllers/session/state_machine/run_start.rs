//! Turns a polled work item into a run: first the `SandboxSession`, then the Secret, and only then the ack.
//!
//! Only a poll returns the work secret, and the API never redelivers an acked item. In this order, a failure before
//! the ack just drops the offer, which costs one redelivery.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    action::{Action, ApiCall, Credential, Transition},
    machine::{OfferState, StateMachine, WorkSecretState},
    observation::{Observation, WorkOffer},
    snapshot::{DELAYED_CREATION_WINDOW, PvcState},
};
use crate::{
    cache::Role,
    crd::{Phase, Reason, Run, SessionStatus, StatusReason},
};

impl StateMachine {
    pub(super) fn start_run(&self, observed: &Observation) -> Option<Action> {
        match (&self.offer, observed.snapshot.get_status()) {
            // A later delivery's work secret is stored after the ack, which ends the deliveries.
            (OfferState::Absent | OfferState::JustAcked { .. }, _) => (observed.snapshot.get_stored_instructions())
                .filter(|_| self.work_secret == WorkSecretState::Superseded)
                .map(Action::WriteSecret),
            (OfferState::Stored(offer), Some(status)) => {
                Some(if offer.has_work_secret && observed.snapshot.get_stored_instructions().is_none() {
                    Action::WriteSecret(status.to_instructions())
                } else {
                    Action::CallApi(Credential::EnvironmentKey, ApiCall::Ack)
                })
            }
            // The other rules shut down the previous run first, because its work item is known to be queued.
            (OfferState::Received(_), Some(status)) if status.phase.needs_pod() => None,
            (OfferState::Received(offer), Some(status)) => Some(store_new_run(offer, observed, status)),
            (OfferState::Received(offer) | OfferState::Stored(offer), None) => {
                Some(store_new_run(offer, observed, &SessionStatus::new_sleeping(observed.now.wall)))
            }
        }
    }

    /// Transfers a warm Pod and its PVC to the session. The PVC comes first, because until then the deletion of the
    /// `SelfHostedEnvironment` would cascade to it.
    pub(super) fn adopt_warm_objects(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        if observed.snapshot.session.is_deleted() {
            return None;
        }
        if observed.snapshot.pvc == PvcState::Warm {
            return Some(Action::AdoptPvc);
        }
        let pod = self.get_current_pod(observed, status)?;
        (pod.role == Role::Warm && !pod.is_deleted()).then_some(Action::PatchPod)
    }
}

fn store_new_run(offer: &WorkOffer, observed: &Observation, status: &SessionStatus) -> Action {
    let now = observed.now.wall;
    let mut next = match select_initial_phase(offer, status) {
        (phase, Some(reason)) => status.clone().with_phase(phase, now).with_reason(reason),
        (phase, None) => status.clone().with_phase(phase, now).without_reason(),
    };
    next.since = Time(now);
    next.runs = next.runs.saturating_add(1);
    // Once no request can create the discarded PVC, a PVC with its name can only be a restored one.
    if !observed.snapshot.has_discarded_pvc && status.has_been_in_phase_for(DELAYED_CREATION_WINDOW, now) {
        next.discarded_claim = None;
    }
    if let Ok(profile) = &offer.profile {
        next.profile.clone_from(profile);
    }
    let profile = offer.profile.clone().unwrap_or_default();
    next.run = Some(Run::new(offer.work_id.clone(), offer.base_url.clone(), profile, now));
    // A warm Pod has mounted an empty PVC, so it cannot serve a session that already has a workspace.
    let can_use_warm_pod = next.phase == Phase::Starting && status.volume_claim.is_none();
    let object_name = offer.warm_pod.as_ref().filter(|_| can_use_warm_pod).unwrap_or(&offer.object_name);
    next.secret = offer.has_work_secret.then(|| object_name.clone());
    if next.phase.needs_pod() {
        next.pod = Some(object_name.clone());
        if observed.policy.is_none_or(|policy| policy.has_persistent_workspace) {
            next.volume_claim.get_or_insert_with(|| object_name.clone());
        }
    }
    Action::update_status(status, next, Transition::StartRun)
}

fn select_initial_phase(offer: &WorkOffer, status: &SessionStatus) -> (Phase, Option<StatusReason>) {
    if !offer.has_work_secret {
        let message = "the API issued no work secret for this session, and the environment key never enters a Pod; \
                       ask Anthropic's support to enable memory stores on self-hosted sandboxes for your organisation";
        (Phase::Failing, Some(StatusReason::new(Reason::NoWorkSecret, message)))
    } else if let Err(reason) = &offer.profile {
        (Phase::Failing, Some(reason.clone()))
    } else if let Some(retiring) = &status.retiring {
        let message = format!("waiting for Pod {} of the previous run to terminate", retiring.pod);
        (Phase::Pending, Some(StatusReason::new(Reason::ReplacingPod, message)))
    } else {
        (Phase::Starting, None)
    }
}
