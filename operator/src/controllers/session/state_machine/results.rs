//! Updates the state machine with the result of an action.

use std::{mem, time::Duration};

use tokio::time::Instant;

use super::{
    action::{
        Action, ActionFailure, ActionResult, ApiCall, Credential, MAX_RETRY_AFTER, StatusUpdate, Transition, TurnState,
    },
    lease_watch::{ItemChange, LeaseWatch},
    machine::{
        Admission, CacheState, CredentialState, EvictionLookup, OfferState, PodCreation, PodPatches, StateMachine,
        StopRequest, TurnObservation, WorkSecretState,
    },
};
use crate::crd::{Reason, StatusReason, v1alpha1::Phase};

/// How long to wait before retrying a Pod or a PVC that admission rejected.
const ADMISSION_RETRY_DELAY: Duration = Duration::from_secs(1);
/// A turn state is only acted on together with a later lease read, so one is due within this time.
const LEASE_READ_DELAY_AFTER_TURN_STATE: Duration = Duration::from_secs(1);
/// After each `PatchPod`, the lease is read to see whether the runner has taken it. The delay starts at twice this
/// value, and doubles with each patch up to `MAX_PATCH_DELAY_DOUBLINGS` times.
const BASE_PATCH_DELAY: Duration = Duration::from_millis(500);
const MAX_PATCH_DELAY_DOUBLINGS: u32 = 5;
/// More conflicts in a row than this are not a race: for example, the CRD is not installed.
const MAX_IMMEDIATE_RETRIES: u32 = 2;

/// When an action was executed.
#[derive(Clone, Copy, Debug)]
pub struct ActionTiming {
    pub started_at: Instant,
    pub finished_at: Instant,
}

impl StateMachine {
    /// Call this after each action that [`Self::decide`] returns, including [`Action::Watch`] and [`Action::Tick`].
    pub fn apply_result(&mut self, action: &Action, result: ActionResult, timing: ActionTiming) {
        let now = timing.finished_at;
        self.record_attempt(action, &result, timing.started_at);
        // A stranded item outlasts only the recovery of a status without a run.
        self.stranded_item.take_if(|_| match action {
            Action::RefreshCache => false,
            Action::UpdateStatus(update) => update.status.run.is_some(),
            _ => true,
        });
        if let OfferState::JustAcked { .. } = self.offer {
            self.offer = OfferState::Absent;
        }
        // An uncached read and a dry run are each valid for one decision only.
        if self.cache == CacheState::Refreshed {
            self.cache = CacheState::Unverified;
        }
        if self.admission == Admission::DryRunPassed {
            self.admission = Admission::Unknown;
        }
        match result {
            ActionResult::Succeeded | ActionResult::Evicted(_) => self.apply_success(action, now),
            ActionResult::Failed(failure) => self.apply_failure(action, failure, now),
            ActionResult::TurnState(state) => {
                self.turn = Some(TurnObservation { state, requested_at: timing.started_at });
                self.lease.schedule_read_by(now + LEASE_READ_DELAY_AFTER_TURN_STATE);
            }
            ActionResult::Heartbeat(response) => {
                let credential_state = match &response {
                    Err(error) if error.is_unauthorized() => CredentialState::Rejected,
                    _ => CredentialState::Usable,
                };
                // A turn state from before a stop or a takeover may have missed a user message.
                if self.lease.record_heartbeat(response, timing.started_at, now) == ItemChange::Changed {
                    self.invalidate_turn_state();
                }
                self.record_credential_state(action, credential_state, now);
            }
        }
    }

    /// Records what follows from having sent the request, even if its response was lost.
    fn record_attempt(&mut self, action: &Action, result: &ActionResult, started_at: Instant) {
        match action {
            // If the operator holds the lease when a Pod is permitted, the lease later shows whether a runner started.
            Action::UpdateStatus(update)
                if update.status.phase == Phase::Starting
                    && self.admission == Admission::DryRunPassed
                    && self.lease.is_held() =>
            {
                self.lease.mark_unused_by_runner();
            }
            Action::CreatePod
                if !matches!(
                    result,
                    ActionResult::Failed(ActionFailure::QuotaExceeded(_) | ActionFailure::Denied(_))
                ) =>
            {
                self.pod_creation = PodCreation::PossiblyCreated;
            }
            // The write is not repeated. If it failed and the stored token is revoked, the run fails visibly.
            Action::WriteSecret(_) if self.work_secret == WorkSecretState::Superseded => {
                (self.work_secret, self.token) = (WorkSecretState::Current, CredentialState::Usable);
            }
            // The request is not repeated, because the Pod's replacement waits for it.
            Action::GetEviction { pod_uid } => {
                let message = if let ActionResult::Evicted(message) = result { Some(message.clone()) } else { None };
                self.eviction_lookup = Some(EvictionLookup { pod_uid: pod_uid.clone(), message });
            }
            Action::CallApi(_, ApiCall::GetTurnState) => self.turn_requested_at = started_at,
            _ => {}
        }
    }

    fn apply_success(&mut self, action: &Action, now: Instant) {
        match action {
            // Neither waiting nor reading shows that a failed write would succeed, so the backoff is kept.
            Action::Finish | Action::Watch { .. } | Action::Tick => return,
            Action::RefreshCache => {
                self.cache = CacheState::Refreshed;
                return;
            }
            Action::UpdateStatus(update) => self.apply_status_update(update, now),
            Action::DeleteSecret(_) => self.released_secret = None,
            Action::CreatePvc | Action::CreatePod => self.admission = Admission::Unknown,
            Action::DryRunPod => self.admission = Admission::DryRunPassed,
            Action::PatchPod => {
                let count = self.pod_patches.map_or(0, |patches| patches.count) + 1;
                self.pod_patches = Some(PodPatches { count, last_patched_at: now });
                self.lease.schedule_read_by(now + BASE_PATCH_DELAY * 2_u32.pow(count.min(MAX_PATCH_DELAY_DOUBLINGS)));
            }
            Action::CallApi(_, ApiCall::Ack) => {
                if let OfferState::Stored(offer) = mem::replace(&mut self.offer, OfferState::Absent) {
                    self.offer = OfferState::JustAcked { offer, acked_at: now };
                }
                self.lease = LeaseWatch::acked(now);
            }
            Action::CallApi(_, ApiCall::Stop) => {
                self.stop_request = StopRequest::Accepted;
                self.lease.invalidate(now);
                self.invalidate_turn_state();
            }
            Action::CallApi(_, ApiCall::FailOpenCalls(_)) => self.invalidate_turn_state(),
            Action::CallApi(_, ApiCall::Heartbeat { .. } | ApiCall::GetTurnState)
            | Action::DeleteSession
            | Action::WriteSecret(_)
            | Action::AdoptPvc
            | Action::DeleteDiscardedPvc
            | Action::GetEviction { .. }
            | Action::DeleteRetiringPod(_) => {}
        }
        self.backoff.reset();
    }

    fn apply_status_update(&mut self, update: &StatusUpdate, now: Instant) {
        self.conflict_count = 0;
        if let Some(name) = &update.released_secret {
            self.work_secret = WorkSecretState::Current;
            self.released_secret = Some(name.clone());
        }
        match &update.transition {
            Transition::StartRun => {
                if let OfferState::Received(offer) = &self.offer {
                    self.offer = OfferState::Stored(offer.clone());
                }
                self.pod_creation = match update.status.phase {
                    Phase::Starting => PodCreation::NeverCreated,
                    _ => PodCreation::PossiblyCreated,
                };
            }
            Transition::PermitPodCreation => self.pod_creation = PodCreation::NeverCreated,
            Transition::ContinueRun => self.pod_creation = PodCreation::PossiblyCreated,
            Transition::Recover | Transition::ReplacePod | Transition::ShutDown => {
                self.pod_creation = PodCreation::PossiblyCreated;
                self.invalidate_api_state(now);
            }
            Transition::UpdateRetiringPod => self.invalidate_api_state(now),
            Transition::FinishRetirement { uid } => {
                self.retired_pod_uid.clone_from(uid);
                self.invalidate_api_state(now);
            }
            Transition::UpdateDetails => {}
        }
    }

    /// Discards what is known of the lease and the turn, because a runner may have taken or stopped the work item
    /// since they were read. An offered item is known to be queued.
    fn invalidate_api_state(&mut self, now: Instant) {
        if !self.has_offer() {
            self.lease.invalidate(now);
        }
        self.invalidate_turn_state();
    }

    fn invalidate_turn_state(&mut self) {
        self.turn.take_if(|turn| turn.state != TurnState::SessionEnded);
    }

    fn apply_failure(&mut self, action: &Action, failure: ActionFailure, now: Instant) {
        let credential_state = match failure {
            ActionFailure::Unauthorized => CredentialState::Rejected,
            _ => CredentialState::Usable,
        };
        self.record_credential_state(action, credential_state, now);
        let backoff_delay = self.backoff.next_delay();
        match (action, failure) {
            // The garbage collector deletes the Secret later.
            (Action::DeleteSecret(_), _) => self.released_secret = None,
            (Action::CreatePvc, ActionFailure::QuotaExceeded(message) | ActionFailure::Denied(message)) => {
                self.record_rejection(StatusReason::new(Reason::WaitingForStorage, message), now);
            }
            (Action::DryRunPod | Action::CreatePod, ActionFailure::QuotaExceeded(message)) => {
                self.record_rejection(StatusReason::new(Reason::WaitingForQuota, message), now);
            }
            (Action::DryRunPod | Action::CreatePod, ActionFailure::Denied(message)) => {
                self.record_rejection(StatusReason::new(Reason::PodRefused, message), now);
            }
            // A conflicting status update is decided again right after an uncached read, and keeps the offer.
            (Action::UpdateStatus(_), ActionFailure::StaleObservation)
                if self.conflict_count < MAX_IMMEDIATE_RETRIES =>
            {
                self.conflict_count += 1;
                self.cache = CacheState::Stale;
            }
            (_, ActionFailure::StaleObservation) => {
                self.cache = CacheState::Stale;
                self.schedule_retry(action, backoff_delay, now);
            }
            (_, ActionFailure::Indeterminate { retry_after }) => {
                if !matches!(action, Action::CallApi(..)) {
                    self.cache = CacheState::Stale;
                }
                self.schedule_retry(action, retry_after.clamp(backoff_delay, MAX_RETRY_AFTER), now);
            }
            (_, ActionFailure::QuotaExceeded(_) | ActionFailure::Denied(_) | ActionFailure::Unauthorized) => {
                self.schedule_retry(action, backoff_delay, now);
            }
        }
    }

    fn record_rejection(&mut self, reason: StatusReason, now: Instant) {
        self.admission = Admission::Rejected { reason, retry_at: now + ADMISSION_RETRY_DELAY };
    }

    /// Pauses for `delay`, and discards whatever the failed `action` may have changed.
    fn schedule_retry(&mut self, action: &Action, delay: Duration, now: Instant) {
        self.retry_at = now + delay;
        if let Action::CallApi(_, ApiCall::FailOpenCalls(_) | ApiCall::Stop) = action {
            self.invalidate_turn_state();
        }
        if self.has_offer() {
            // The API redelivers a work item that was not acked. The next lease read shows whether this one was.
            self.offer = OfferState::Absent;
            self.lease = LeaseWatch::unknown(now);
        } else if let Action::CallApi(_, ApiCall::Stop) | Action::CreatePod = action {
            self.lease.invalidate(now);
        }
    }

    fn record_credential_state(&mut self, action: &Action, state: CredentialState, now: Instant) {
        match action {
            // A rejected token is never used again, so the lease is read immediately with the environment key.
            Action::CallApi(Credential::SessionToken, _) if state == CredentialState::Rejected => {
                self.token = state;
                self.lease.schedule_read_by(now);
            }
            Action::CallApi(Credential::EnvironmentKey, _) => self.environment_key = state,
            _ => {}
        }
    }
}
