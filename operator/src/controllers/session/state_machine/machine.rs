//! The state that is kept between decisions, and the priority of the rules.

use std::time::Duration;

use agents_api::Backoff;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    action::{Action, ApiCall, Credential, Transition, TurnState},
    lease_watch::LeaseWatch,
    observation::{Observation, StrandedWorkItem, WorkOffer},
    retention,
    snapshot::PvcState,
};
use crate::{
    cache::PodView,
    crd::{Phase, SessionStatus, StatusReason},
};

/// How often a running session re-evaluates the deadlines of an earlier Pod that is still in `status.retiring`.
const RETIRING_POD_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The in-memory state of one session. The sibling modules each implement a group of its rules.
#[derive(Debug)]
pub struct StateMachine {
    pub(super) offer: OfferState,
    pub(super) work_secret: WorkSecretState,
    pub(super) stranded_item: Option<StrandedWorkItem>,
    pub(super) lease: LeaseWatch,
    pub(super) token: CredentialState,
    pub(super) environment_key: CredentialState,
    /// The last known turn state, unless an event since then may have changed it.
    pub(super) turn: Option<TurnObservation>,
    /// When the last `GetTurnState` was sent, whether or not it succeeded.
    pub(super) turn_requested_at: Instant,
    pub(super) stop_request: StopRequest,
    pub(super) admission: Admission,
    pub(super) pod_creation: PodCreation,
    pub(super) pod_patches: Option<PodPatches>,
    /// The cache keeps a deleted Pod for a while under the name that its replacement takes. The UID tells them apart.
    pub(super) retired_pod_uid: Option<String>,
    pub(super) eviction_lookup: Option<EvictionLookup>,
    /// A Secret that the status no longer names. It is deleted when nothing else is due.
    pub(super) released_secret: Option<String>,
    pub(super) cache: CacheState,
    /// After a failed action, only heartbeats are sent before this time.
    pub(super) retry_at: Instant,
    pub(super) backoff: Backoff,
    /// How many status updates have conflicted since the last one that succeeded.
    pub(super) conflict_count: u32,
}

/// The progress of a polled work item toward its ack.
#[derive(Debug)]
pub(super) enum OfferState {
    /// No work item is waiting for an ack.
    Absent,
    Received(WorkOffer),
    /// `status.run` describes the work item. The Secret and the ack remain.
    Stored(WorkOffer),
    /// The previous action was the ack. A poll that returned before `acked_at` may not have been received yet.
    JustAcked {
        offer: WorkOffer,
        acked_at: Instant,
    },
}

/// What the caller of [`StateMachine::receive_offer`] does with the polled work item.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OfferDisposition {
    /// Keep it in place of any earlier one.
    Replace,
    /// It is another delivery of the item that is being claimed. Only its work secret replaces the earlier one.
    UpdateWorkSecret,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WorkSecretState {
    Current,
    /// A later delivery has a work secret that the run's Secret lacks. The API may have revoked the earlier one.
    Superseded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CredentialState {
    /// The credential is untried, or was not rejected.
    Usable,
    Rejected,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TurnObservation {
    pub state: TurnState,
    pub requested_at: Instant,
}

/// Whether the API has accepted a stop request from this state machine for the current run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StopRequest {
    NotSent,
    Accepted,
}

/// The last response of Kubernetes admission to the run's Pod or PVC.
#[derive(Debug, PartialEq)]
pub(super) enum Admission {
    Unknown,
    /// The previous action was a dry run of the Pod, and it succeeded.
    DryRunPassed,
    Rejected {
        reason: StatusReason,
        retry_at: Instant,
    },
}

/// Distinguishes a Pod that was never created from one that has disappeared, while the phase is `Starting`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PodCreation {
    /// This state machine stored `Starting`, and no create request can have succeeded since.
    NeverCreated,
    PossiblyCreated,
}

/// The successful `PatchPod` actions of the current run.
#[derive(Clone, Copy, Debug)]
pub(super) struct PodPatches {
    pub count: u32,
    pub last_patched_at: Instant,
}

/// The outcome of the last `GetEviction`.
#[derive(Debug)]
pub(super) struct EvictionLookup {
    pub pod_uid: String,
    /// `None` if the Pod was not evicted, or if the request failed.
    pub message: Option<String>,
}

/// How far the next observation can be trusted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CacheState {
    /// The cache may lag behind the API server.
    Unverified,
    /// The previous action was an uncached read.
    Refreshed,
    /// A request conflicted or had an unknown outcome, so an uncached read must come next.
    Stale,
}

impl StateMachine {
    pub fn new(now: Instant) -> Self {
        Self {
            offer: OfferState::Absent,
            work_secret: WorkSecretState::Current,
            stranded_item: None,
            lease: LeaseWatch::unknown(now),
            token: CredentialState::Usable,
            environment_key: CredentialState::Usable,
            turn: None,
            turn_requested_at: now,
            stop_request: StopRequest::NotSent,
            admission: Admission::Unknown,
            pod_creation: PodCreation::PossiblyCreated,
            pod_patches: None,
            retired_pod_uid: None,
            eviction_lookup: None,
            released_secret: None,
            cache: CacheState::Unverified,
            retry_at: now,
            backoff: Backoff::default(),
            conflict_count: 0,
        }
    }

    /// Accepts a work item that a poll returned at `polled_at`.
    ///
    /// The API delivers an item again every few seconds until it is acked. That must not restart the claim, or a claim
    /// with slow writes would never finish.
    pub fn receive_offer(&mut self, offer: WorkOffer, polled_at: Instant, now: Instant) -> OfferDisposition {
        if self.has_session_ended() {
            return OfferDisposition::Drop;
        }
        let is_redelivery = match &mut self.offer {
            OfferState::Received(current) if current.is_same_item(&offer) => {
                *current = offer;
                return OfferDisposition::Replace;
            }
            OfferState::Stored(current) => current.is_same_item(&offer),
            OfferState::JustAcked { offer: current, acked_at } => {
                polled_at <= *acked_at && current.is_same_item(&offer)
            }
            OfferState::Absent | OfferState::Received(_) => false,
        };
        if is_redelivery {
            if offer.has_work_secret {
                self.work_secret = WorkSecretState::Superseded;
            }
            return OfferDisposition::UpdateWorkSecret;
        }
        // The API only offers a queued item, so any earlier run is over.
        *self = Self {
            offer: OfferState::Received(offer),
            lease: LeaseWatch::polled(now),
            retired_pod_uid: self.retired_pod_uid.take(),
            released_secret: self.released_secret.take(),
            ..Self::new(now)
        };
        OfferDisposition::Replace
    }

    /// Accepts a work item that is acked and has no worker. It is ignored if the session has a run.
    pub fn receive_stranded_item(&mut self, item: StrandedWorkItem) {
        self.stranded_item = Some(item);
    }

    /// Records that the API has reported the session as terminated or deleted.
    pub fn mark_session_ended(&mut self, now: Instant) {
        self.turn = Some(TurnObservation { state: TurnState::SessionEnded, requested_at: now });
    }

    /// Whether a polled work item is waiting for its ack.
    pub fn has_offer(&self) -> bool {
        matches!(self.offer, OfferState::Received(_) | OfferState::Stored(_))
    }

    /// Whether a later action needs the polled work item.
    pub fn needs_work_item(&self) -> bool {
        self.has_offer() || self.work_secret == WorkSecretState::Superseded
    }

    /// Returns the next action.
    pub fn decide(&self, observed: &Observation) -> Action {
        match self.decide_as_leader(observed) {
            // Renewing a held lease is safe without leadership, and must continue while Kubernetes is unreachable.
            heartbeat @ Action::CallApi(_, ApiCall::Heartbeat { .. }) if self.lease.is_held() => heartbeat,
            action if observed.is_leader || action.is_idle() => action,
            _ => Action::Tick,
        }
    }

    fn decide_as_leader(&self, observed: &Observation) -> Action {
        // No other action and no backoff may delay a heartbeat.
        if let Some(heartbeat) = self.heartbeat_if_due(observed) {
            return heartbeat;
        }
        if observed.now.monotonic < self.retry_at {
            // The retention controller repeats a failed action of a session without a run, with a longer backoff.
            return if self.is_active(observed) { Action::Tick } else { Action::Finish };
        }
        if self.cache == CacheState::Stale {
            return Action::RefreshCache;
        }
        let action =
            self.recover_status(observed).or_else(|| self.start_run(observed)).unwrap_or_else(|| {
                match observed.snapshot.get_status() {
                    None => Action::Finish,
                    Some(status) if status.run.is_some() => self.advance_run(observed, status),
                    Some(status) => self
                        .recover_stranded_item(observed, status)
                        .unwrap_or_else(|| self.enforce_retention(observed, status)),
                }
            });
        match &self.released_secret {
            Some(name) if action.is_idle() => Action::DeleteSecret(name.clone()),
            _ => action,
        }
    }

    /// Whether the task has work that no other component would start again.
    fn is_active(&self, observed: &Observation) -> bool {
        let has_work =
            |status: &SessionStatus| status.run.is_some() || (self.has_session_ended() && status.phase != Phase::Ended);
        self.has_offer() || observed.snapshot.get_status().is_some_and(has_work)
    }

    fn advance_run(&self, observed: &Observation, status: &SessionStatus) -> Action {
        self.adopt_warm_objects(observed, status)
            .or_else(|| self.terminate_retiring_pod(observed, status))
            .or_else(|| match status.phase {
                Phase::Pending | Phase::Starting | Phase::Running => self.supervise_run(observed, status),
                Phase::Stopping | Phase::Failing | Phase::Sleeping | Phase::Ended => {
                    self.shut_down_run(observed, status)
                }
            })
            .or_else(|| self.take_over_lease(observed, status))
            .or_else(|| {
                let needs_adoption = matches!(observed.snapshot.pvc, PvcState::Unadopted | PvcState::Restored);
                (needs_adoption && !observed.snapshot.session.is_deleted()).then_some(Action::AdoptPvc)
            })
            // If the status were lost, nothing would distinguish the discarded PVC from the workspace.
            .or_else(|| observed.snapshot.has_discarded_pvc.then_some(Action::DeleteDiscardedPvc))
            .unwrap_or_else(|| {
                if self.is_runner_serving(observed, status) {
                    Action::Watch { deadline: get_watch_deadline(observed, status) }
                } else {
                    Action::Tick
                }
            })
    }

    fn enforce_retention(&self, observed: &Observation, status: &SessionStatus) -> Action {
        if observed.snapshot.has_discarded_pvc {
            return Action::DeleteDiscardedPvc;
        }
        if self.has_session_ended() && status.phase != Phase::Ended {
            let next = status.clone().with_phase(Phase::Ended, observed.now.wall);
            return Action::update_status(status, next, Transition::ShutDown);
        }
        match retention::get_due_action(observed, status) {
            // A PVC that lost its label before this leader started is not cached, and would never be deleted.
            Some(discard @ Action::UpdateStatus(_)) if observed.snapshot.pvc == PvcState::Absent => {
                self.require_uncached_read(discard)
            }
            action => action.unwrap_or(Action::Finish),
        }
    }

    fn heartbeat_if_due(&self, observed: &Observation) -> Option<Action> {
        let status = observed.snapshot.get_status().filter(|status| status.run.is_some())?;
        if self.has_offer() || !self.lease.is_due(observed.now.monotonic) || self.is_runner_serving(observed, status) {
            return None;
        }
        self.call_api(observed, ApiCall::Heartbeat { expected_value: self.lease.get_expected_value() })
    }

    /// Whether a healthy Pod has taken over the lease. The operator then sends no heartbeats, because the Pod's
    /// liveness probe detects a frozen runner.
    fn is_runner_serving(&self, observed: &Observation, status: &SessionStatus) -> bool {
        status.phase == Phase::Running
            && !self.lease.is_held()
            && self.get_current_pod(observed, status).is_some_and(PodView::is_healthy)
    }

    /// Heartbeats with another holder's lease value: immediately if an uncached read shows that no runner of this run
    /// can be alive, and otherwise only after the holder has stopped heartbeating.
    fn take_over_lease(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        if status.phase == Phase::Running {
            return None;
        }
        let expected_value = self.lease.get_takeover_value()?;
        let heartbeat = self.call_api(observed, ApiCall::Heartbeat { expected_value })?;
        let pods = [self.get_current_pod(observed, status), observed.snapshot.retiring_pod.as_deref()];
        let may_have_runner = pods.into_iter().flatten().any(PodView::may_have_runner);
        if !may_have_runner && self.is_lease_for_this_run(observed, status) {
            Some(self.require_uncached_read(heartbeat))
        } else {
            self.lease.is_holder_silent().then_some(heartbeat)
        }
    }

    /// Whether the lease certainly belongs to the run in `status`. Without this run's token, the holder could be an
    /// external worker that serves a later run, unless persistent workspaces rule out such workers.
    pub(super) fn is_lease_for_this_run(&self, observed: &Observation, status: &SessionStatus) -> bool {
        self.is_token_usable(observed)
            || (status.phase == Phase::Failing && observed.policy.is_some_and(|policy| policy.has_persistent_workspace))
    }

    /// Returns the run's Pod, even if it was deleted, unless that Pod is retiring or retired.
    pub(super) fn get_current_pod<'a>(
        &self,
        observed: &Observation<'a>,
        status: &SessionStatus,
    ) -> Option<&'a PodView> {
        let is_retiring = |pod: &PodView| status.retiring.as_ref().is_some_and(|retiring| retiring.pod == pod.name);
        observed.snapshot.pod.as_deref().filter(|pod| !is_retiring(pod) && !self.is_retired(pod))
    }

    pub(super) fn is_retired(&self, pod: &PodView) -> bool {
        self.retired_pod_uid.as_ref() == Some(&pod.uid)
    }

    /// Guards an action that would be unsafe if the cache were stale: refreshes the cache first, and decides again.
    pub(super) fn require_uncached_read(&self, action: Action) -> Action {
        if self.cache == CacheState::Refreshed { action } else { Action::RefreshCache }
    }

    pub(super) fn is_token_usable(&self, observed: &Observation) -> bool {
        observed.has_token && self.token == CredentialState::Usable
    }

    /// Pairs `call` with the best available credential. Returns `None` if there is no credential.
    pub(super) fn call_api(&self, observed: &Observation, call: ApiCall) -> Option<Action> {
        if self.is_token_usable(observed) {
            return Some(Action::CallApi(Credential::SessionToken, call));
        }
        observed.policy?.has_environment_key.then_some(Action::CallApi(Credential::EnvironmentKey, call))
    }

    /// Requests the turn state if the last request was sent at least `interval` ago.
    pub(super) fn poll_turn_state(&self, observed: &Observation, interval: Duration) -> Option<Action> {
        if observed.now.monotonic < self.turn_requested_at + interval {
            return None;
        }
        self.call_api(observed, ApiCall::GetTurnState)
    }

    pub(super) fn has_session_ended(&self) -> bool {
        self.turn.is_some_and(|turn| turn.state == TurnState::SessionEnded)
    }
}

/// Returns the earliest time at which the decision for a running session can change although no object has changed.
fn get_watch_deadline(observed: &Observation, status: &SessionStatus) -> Option<Timestamp> {
    let retiring_pod_check = status.retiring.as_ref().map(|_| observed.now.wall + RETIRING_POD_CHECK_INTERVAL);
    [status.get_run_deadline(observed), retiring_pod_check].into_iter().flatten().min()
}
