//! Passes a polled work item to its session's task, with its profile and a warm Pod if one is ready.

use std::{sync::Arc, time::Duration};

use agents_api::{Client, Work, parse_sessions_token};
use jiff::Timestamp;
use kube::{Resource, runtime::events::EventType};
use secrecy::SecretString;
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    context::EnvironmentContext,
    handle::EnvironmentHandle,
    readiness::find_profile_problem,
    state::StateEvent,
    usage::{ReservedSlot, SessionUsage},
    warm_pool::select_warm_pod,
};
use crate::{
    builders,
    controllers::session::{PolledWorkItem, SessionMessage, WorkOffer},
    crd::{DEFAULT_PROFILE, Phase, Reason, SandboxSession, StatusReason, WorkspaceState},
};

/// The API offers a work item again when it has had no ack for 5 s.
const PROFILE_LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
pub enum DispatchOutcome {
    /// The work item is passed to its session, or is left in the queue until its profile is ready.
    Dispatched,
    /// The work item is a health check, or its session has ended.
    NeedsNoPod,
}

/// Reserves a slot for `work` before it returns, so that the next poll decision counts it.
pub fn dispatch_work_item(
    context: &Arc<EnvironmentContext>,
    handle: &Arc<EnvironmentHandle>,
    client: &Client,
    work: &Work,
) -> DispatchOutcome {
    let Some(session_id) = work.session_id() else { return DispatchOutcome::NeedsNoPod };
    let session_name = builders::get_session_name(&handle.key.id, session_id);
    let session = context.operator.caches.sessions.get(&handle.key, &session_name);
    let status = session.as_ref().and_then(|session| session.status.as_ref());
    if status.is_some_and(|status| status.phase == Phase::Ended) {
        return DispatchOutcome::NeedsNoPod;
    }
    // A work item keeps its creation time when it is queued again, so only a session's first wait can be measured.
    let queued_at = work.created_at.filter(|_| status.is_none());
    let dispatch = Dispatch {
        context: context.clone(),
        handle: handle.clone(),
        work: work.clone(),
        custom_headers: client.extra_headers().to_custom_headers(),
        session_id: session_id.into(),
        session_name,
        session: session.clone(),
        queue_duration: queued_at.map(|time| Timestamp::now().duration_since(time).unsigned_abs()),
        polled_at: Instant::now(),
    };
    // The profile of a deferred work item is known, so the session is not read again while that profile is blocked.
    let deferred = handle.get_current().state.deferred_work.get(&work.id).cloned();
    if deferred.is_some_and(|deferred| dispatch.defer_if_blocked(&deferred.profile)) {
        return DispatchOutcome::Dispatched;
    }
    if handle.resource().spec.profiles.is_empty() {
        dispatch.send_to_session(Ok(DEFAULT_PROFILE.into()));
        return DispatchOutcome::Dispatched;
    }
    let (reservation, client) = (dispatch.reserve_slot(DEFAULT_PROFILE, None), client.clone());
    let select_and_send = async move {
        match dispatch.select_profile(&client).await {
            Ok(profile) => dispatch.send_to_session(profile),
            Err(error) => {
                dispatch.context.operator.record_api_error(&dispatch.handle.key, &error);
                tracing::warn!(%error, "cannot read the session to select its profile; the API will offer it again");
            }
        }
        drop(reservation);
    };
    tokio::spawn(select_and_send.in_current_span());
    DispatchOutcome::Dispatched
}

/// Keeps a slot and a warm Pod from being given to another work item, until it is dropped.
struct SlotReservation {
    handle: Arc<EnvironmentHandle>,
    slot: ReservedSlot,
}

impl Drop for SlotReservation {
    fn drop(&mut self) {
        self.handle.record(StateEvent::SlotReleased(self.slot.clone()));
    }
}

struct Dispatch {
    context: Arc<EnvironmentContext>,
    handle: Arc<EnvironmentHandle>,
    work: Work,
    custom_headers: Option<SecretString>,
    session_id: String,
    /// The name of the `SandboxSession`.
    session_name: String,
    /// `None` for a new session.
    session: Option<Arc<SandboxSession>>,
    queue_duration: Option<Duration>,
    polled_at: Instant,
}

impl Dispatch {
    /// The outer error is a failed request. The inner error is a session that names an unknown profile.
    async fn select_profile(&self, client: &Client) -> agents_api::Result<Result<String, StatusReason>> {
        // The API may show a session only to that session's own token.
        let token = self.work.secret.as_ref().and_then(parse_sessions_token);
        let client = token.map_or_else(|| Ok(client.clone()), |token| client.with_credential(&token))?;
        let session = match client.with_timeout(PROFILE_LOOKUP_TIMEOUT).session(&self.session_id).await {
            // The work item of a deleted session is still claimed, so that it gets stopped.
            Err(error) if error.is_session_not_found(&self.session_id) => return Ok(Ok(DEFAULT_PROFILE.into())),
            session => session?,
        };
        Ok(match self.handle.resource().spec.select_profile(&session.metadata, session.agent_id()) {
            Ok(profile) => Ok(profile.map_or(DEFAULT_PROFILE, |profile| &profile.name).into()),
            Err(error) => Err(StatusReason::new(Reason::UnknownProfile, error.to_string())),
        })
    }

    /// Leaves the work item without an ack if its profile cannot serve it. It then holds no slot and cannot fail at its
    /// start deadline, and the API offers it again. Returns whether it was left.
    fn defer_if_blocked(&self, profile: &str) -> bool {
        let is_blocked = find_profile_problem(&self.handle.get_current().state, profile).is_some();
        if is_blocked {
            self.handle.record(StateEvent::WorkItemDeferred { work_id: self.work.id.clone(), profile: profile.into() });
        }
        is_blocked
    }

    /// An unknown profile fails a new session. A session that has been served before keeps its workspace and continues
    /// without a profile, because its metadata was valid when it started.
    fn replace_removed_profile(&self, selection: Result<String, StatusReason>) -> Result<String, StatusReason> {
        let Some((session, status)) =
            self.session.as_ref().and_then(|session| Some((session, session.status.as_ref()?)))
        else {
            return selection;
        };
        let profiles = &self.handle.resource().spec.profiles;
        // The first release stored the last profile only on the PVC.
        let pvc = (status.volume_claim.as_ref().filter(|_| status.profile.is_empty()))
            .and_then(|name| self.context.operator.caches.pvcs.get(&self.handle.key, name));
        let last_profile = pvc.as_ref().map_or(&status.profile, |pvc| &pvc.profile);
        let was_removed = !last_profile.is_empty() && profiles.iter().all(|profile| profile.name != *last_profile);
        let cause = match &selection {
            Ok(profile) if profile == DEFAULT_PROFILE && was_removed => {
                format!("profile {last_profile} was removed")
            }
            Err(unknown) if was_removed || status.workspace == WorkspaceState::Used => unknown.message.clone(),
            _ => return selection,
        };
        let event = StatusReason::new(Reason::ProfileRemoved, format!("the session runs without a profile: {cause}"));
        self.context.operator.publish_event(session.object_ref(&()), EventType::Warning, event);
        Ok(DEFAULT_PROFILE.into())
    }

    fn send_to_session(self, selection: Result<String, StatusReason>) {
        let profile = self.replace_removed_profile(selection);
        if profile.as_ref().is_ok_and(|profile| self.defer_if_blocked(profile)) {
            return;
        }
        let has_pvc =
            self.session.as_ref().and_then(|session| session.status.as_ref()?.volume_claim.as_ref()).is_some();
        let work_secret = self.work.secret.clone().filter(|secret| parse_sessions_token(secret).is_some());
        // A warm Pod has a new PVC, so it cannot serve a session that already has one.
        let warm_profile = profile.clone().ok().filter(|_| work_secret.is_some() && !has_pvc);
        let warm_pod = warm_profile.as_deref().and_then(|profile| self.find_warm_pod(profile));
        self.handle.record(StateEvent::WorkItemDispatched { warm_profile });
        let reservation = self.reserve_slot(profile.as_deref().unwrap_or(DEFAULT_PROFILE), warm_pod.clone());
        let work_item = PolledWorkItem {
            session_id: self.session_id,
            offer: WorkOffer {
                work_id: self.work.id,
                base_url: self.handle.resource().spec.base_url().into(),
                has_work_secret: work_secret.is_some(),
                object_name: builders::generate_run_name(&self.session_name),
                profile,
                warm_pod,
            },
            work_secret,
            custom_headers: self.custom_headers,
            slot_reservation: Box::new(reservation),
            polled_at: self.polled_at,
            queue_duration: self.queue_duration,
        };
        let message = SessionMessage::WorkItemPolled(Box::new(work_item));
        self.context.sessions.send_message(&self.handle.key, &self.session_name, message);
    }

    fn find_warm_pod(&self, profile: &str) -> Option<String> {
        let (objects, state) =
            (self.context.operator.caches.snapshot(&self.handle.key), self.handle.get_current().state);
        let template = &state.get_profile(profile)?.template;
        let usage = SessionUsage::compute(&objects, &state.reserved_slots, Timestamp::now());
        select_warm_pod(&objects, &usage, &template.hash, template.workspace_kind).map(|pod| pod.name.clone())
    }

    fn reserve_slot(&self, profile: &str, warm_pod: Option<String>) -> SlotReservation {
        let slot = ReservedSlot { session_name: self.session_name.clone(), profile: profile.into(), warm_pod };
        self.handle.record(StateEvent::SlotReserved(slot.clone()));
        SlotReservation { handle: self.handle.clone(), slot }
    }
}
