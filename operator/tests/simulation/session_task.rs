//! A model of the reconciler's task for one session. It runs the production state machine over an unreliable network.

use std::{sync::Arc, time::Duration};

use sandbox_operator::controllers::session::{
    WorkOffer,
    state_machine::{
        Action, ActionFailure, ActionResult, ActionTiming, ApiCall, Observation, OfferDisposition, SessionObject,
        Snapshot, StateMachine, TokenCache,
    },
};
use tokio::time::Instant;

use crate::{
    api_session::{SESSION_NAMES, Token},
    fault_schedule::{FaultSchedule, Millis, draw_bool, trace},
    kubernetes::Kubernetes,
    mutation::Mutation,
    request::{DelayedRequest, Request},
    world::World,
};

pub struct PolledItem {
    pub offer: WorkOffer,
    pub token: Option<Token>,
    pub polled_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TaskState {
    /// The task can make its next decision without time passing.
    Runnable,
    Waiting,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum InjectedFault {
    RequestLost,
    ResponseLost,
    /// The sender times out, and the request arrives afterwards.
    RequestDelayed,
}

impl InjectedFault {
    fn draw(faults: &FaultSchedule) -> Option<Self> {
        let choices = [Self::RequestLost, Self::ResponseLost, Self::RequestDelayed];
        faults.occurs(faults.rates.failed_request).then(|| choices[fastrand::usize(..choices.len())])
    }
}

struct InFlightRequest {
    request: Request,
    sent_at: Instant,
    arrives_at: Millis,
}

pub struct SessionTask {
    session_index: usize,
    pub machine: StateMachine,
    /// A polled item that the task receives once its in-flight request has completed.
    pub inbox: Option<PolledItem>,
    /// The polled item that the state machine's offer describes.
    work_item: Option<PolledItem>,
    token_cache: TokenCache<Token>,
    open_call: Option<usize>,
    pub release_requested: bool,
    in_flight: Option<InFlightRequest>,
}

impl SessionTask {
    pub fn new(session_index: usize, now: Instant) -> Self {
        Self {
            session_index,
            machine: StateMachine::new(now),
            inbox: None,
            work_item: None,
            token_cache: TokenCache::default(),
            open_call: None,
            release_requested: false,
            in_flight: None,
        }
    }

    /// Returns the offer of the latest polled item that is not acked, which holds a slot reservation.
    pub fn get_unacked_offer(&self) -> Option<&WorkOffer> {
        self.inbox.as_ref().or(self.work_item.as_ref()).map(|item| &item.offer)
    }

    pub fn into_in_flight_request(self) -> Option<Request> {
        Some(self.in_flight?.request)
    }

    /// Completes the in-flight request if it is due, and then decides and sends the next one.
    pub fn reconcile(&mut self, has_slot: bool, world: &mut World, delayed: &mut Vec<DelayedRequest>) -> TaskState {
        if let Some(in_flight) = self.in_flight.take_if(|in_flight| world.faults.now >= in_flight.arrives_at) {
            self.complete_request(in_flight, world, delayed);
        }
        if self.in_flight.is_some() {
            return TaskState::Waiting;
        }
        let now = world.faults.clock;
        if let Some(item) = self.inbox.take() {
            self.receive_work_item(item, world);
        }
        let snapshot = self.capture_snapshot(world);
        self.token_cache.update(&snapshot, |_, token, _| Some(Token::parse(token)));
        let mut action = self.machine.decide(&Observation {
            now,
            snapshot: &snapshot,
            policy: Some(&world.environment.policy),
            is_leader: world.faults.is_kubernetes_available(),
            has_token: self.token_cache.get_client().is_some(),
            has_slot,
            release_requested: self.release_requested,
        });
        if action.is_idle() {
            let timing = ActionTiming { started_at: now.monotonic, finished_at: now.monotonic };
            self.machine.apply_result(&action, ActionResult::Succeeded, timing);
            return if action == Action::Finish { TaskState::Finished } else { TaskState::Waiting };
        }
        if let Some(mutation) = world.mutation {
            mutation.mutate_action(&mut action, &snapshot);
        }
        self.send_request(action, snapshot, world);
        TaskState::Runnable
    }

    fn receive_work_item(&mut self, item: PolledItem, world: &World) {
        let now = world.faults.clock.monotonic;
        if world.mutation == Some(Mutation::RestartClaimOnRedelivery) {
            self.machine = StateMachine::new(now);
        }
        match (self.machine.receive_offer(item.offer.clone(), item.polled_at, now), &mut self.work_item) {
            (OfferDisposition::Drop, _) => {}
            (OfferDisposition::UpdateWorkSecret, Some(current)) => current.token = item.token,
            (OfferDisposition::UpdateWorkSecret | OfferDisposition::Replace, _) => {
                self.work_item = Some(item);
                self.release_requested = false;
            }
        }
    }

    fn capture_snapshot(&self, world: &World) -> Snapshot {
        let (mut objects, name) = (world.kubernetes.snapshot_cache(), SESSION_NAMES[self.session_index]);
        if world.mutation == Some(Mutation::IgnoreSessionWithoutStatus)
            && objects.sessions.get(name).is_some_and(|session| session.status.is_none())
        {
            objects.sessions = Arc::default();
        }
        // No schedule deletes a `SandboxSession` during a run, so the previous one is not needed.
        Snapshot::capture(&objects, name, SessionObject::Absent)
    }

    fn send_request(&mut self, action: Action, snapshot: Snapshot, world: &World) {
        let request = Request {
            session_index: self.session_index,
            target_uid: self.find_deletion_target(&action, &snapshot, &world.kubernetes),
            action,
            snapshot,
            template_hash: world.environment.policy.template_hash.clone(),
            run_token: self.token_cache.get_client().copied(),
            offered_token: self.work_item.as_ref().and_then(|item| item.token),
            open_call: self.open_call,
        };
        let faults = &world.faults;
        let mut latency = if faults.occurs(faults.rates.slow_request) { fastrand::u64(1..4_000) } else { 0 };
        if !matches!(request.action, Action::CallApi(..) | Action::RefreshCache) {
            latency = latency.max(faults.admission_latency);
        }
        // Even without a fault, one step of the rest of the world may come between a decision and its effect.
        let arrives_at = faults.now + latency + Millis::from(draw_bool(0.15));
        self.in_flight = Some(InFlightRequest { request, sent_at: faults.clock.monotonic, arrives_at });
    }

    /// Returns the UID of the cached object that `action` deletes.
    fn find_deletion_target(&self, action: &Action, snapshot: &Snapshot, kubernetes: &Kubernetes) -> Option<u64> {
        match action {
            Action::DeleteSecret(name) => {
                let owner = kubernetes.secrets.cache.get(name)?.session.as_deref();
                kubernetes.secrets.get_cached_uid(name).filter(|_| owner == Some(SESSION_NAMES[self.session_index]))
            }
            Action::DeleteDiscardedPvc => {
                kubernetes.pvcs.get_cached_uid(snapshot.get_status()?.discarded_claim.as_ref()?)
            }
            Action::DeleteRetiringPod(_) => kubernetes.pods.get_cached_uid(&snapshot.retiring_pod.as_ref()?.name),
            _ => None,
        }
    }

    fn complete_request(&mut self, in_flight: InFlightRequest, world: &mut World, delayed: &mut Vec<DelayedRequest>) {
        let InFlightRequest { mut request, sent_at, .. } = in_flight;
        let is_server_available = match request.action {
            Action::CallApi(..) => world.faults.is_api_available(),
            _ => world.faults.is_kubernetes_available(),
        };
        let fault =
            if is_server_available { InjectedFault::draw(&world.faults) } else { Some(InjectedFault::RequestLost) };
        let result = match fault {
            None => request.execute(world),
            Some(InjectedFault::ResponseLost) => {
                request.execute(world);
                build_timeout_result(&request.action)
            }
            Some(InjectedFault::RequestLost | InjectedFault::RequestDelayed) => build_timeout_result(&request.action),
        };
        trace!(world.faults, "{}: {:?} -> {result:?} {fault:?}", SESSION_NAMES[self.session_index], request.action);
        match result {
            ActionResult::Succeeded => request.cache_response(world),
            ActionResult::TurnState(_) => self.open_call = request.open_call,
            ActionResult::Evicted(_) | ActionResult::Failed(_) | ActionResult::Heartbeat(_) => {}
        }
        let timing = ActionTiming { started_at: sent_at, finished_at: world.faults.clock.monotonic };
        self.machine.apply_result(&request.action, result, timing);
        if !self.machine.needs_work_item() {
            self.work_item = None;
        }
        if fault == Some(InjectedFault::RequestDelayed) {
            // An ack that is delayed by a whole run dequeues the next run's work item.
            let max_delay = if matches!(request.action, Action::CallApi(_, ApiCall::Ack)) && fastrand::bool() {
                60_000
            } else {
                1_500
            };
            delayed.push(DelayedRequest { request, arrives_at: world.faults.draw_time_after(0..max_delay) });
        }
    }
}

fn build_timeout_result(action: &Action) -> ActionResult {
    match action {
        Action::CallApi(_, ApiCall::Heartbeat { .. }) => ActionResult::Heartbeat(Err(agents_api::Error::Timeout)),
        _ => ActionResult::Failed(ActionFailure::Indeterminate { retry_after: Duration::ZERO }),
    }
}
