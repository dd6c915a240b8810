//! A model of a supervised runner, limited to the behaviour that the operator can observe.
//!
//! `tests/integration/runner/test_supervised.py` checks that the real runner behaves this way.

use std::mem;

use agents_api::{HeartbeatOutcome, Lease, NO_HEARTBEAT, Result};
use runner_protocol::{Outcome, Report};
use sandbox_operator::{builders::RunInstructions, controllers::session::TurnState};

use crate::{
    api_session::{ApiSession, Authorization, CallResult, Token},
    fault_schedule::{FaultSchedule, Millis},
};

/// The content of a run's Secret.
#[derive(Clone, Copy, Debug)]
pub struct Assignment {
    pub session_index: usize,
    pub token: Token,
    pub instructions: RunInstructions,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connectivity {
    Connected,
    Disconnected,
}

/// A runner's connection to its session in the API.
pub struct ApiConnection<'a> {
    pub faults: &'a FaultSchedule,
    pub session: &'a mut ApiSession,
    pub token: Token,
    pub connectivity: Connectivity,
}

impl ApiConnection<'_> {
    fn send_request<T>(&mut self, request: impl FnOnce(&mut ApiSession, Authorization) -> Result<T>) -> Result<T> {
        if self.connectivity == Connectivity::Disconnected {
            return Err(agents_api::Error::Timeout);
        }
        self.faults.send_api_request(|| request(self.session, Authorization::SessionToken(self.token)))
    }
}

pub enum RunnerEvent {
    CallStarted,
    Exited(Report),
}

#[derive(Clone, Copy, PartialEq)]
pub enum ContainerStart {
    First,
    Restart,
}

#[derive(Clone, Copy, PartialEq)]
enum RunnerState {
    Serving,
    /// The runner starts no more calls. At `drained_at` it decides whether to stop the work item.
    Draining {
        outcome: Outcome,
        drained_at: Millis,
    },
    /// The runner has decided to stop the work item. A user message can arrive before that request does.
    StoppingWork {
        outcome: Outcome,
    },
}

#[derive(Clone, Copy)]
struct PendingResult {
    call_index: usize,
    result: CallResult,
    ready_at: Millis,
}

pub struct Runner {
    pub assignment: Assignment,
    /// The PVC that holds the journal of started calls.
    pvc_uid: Option<u64>,
    state: RunnerState,
    lease: Lease,
    has_lease: bool,
    is_work_stopped: bool,
    /// Another runner may have started the calls that the first read of the turn state finds open.
    open_calls_may_have_started: bool,
    pending_result: Option<PendingResult>,
    idle_since: Option<Millis>,
    ran_tools: bool,
}

impl Runner {
    pub fn new(assignment: Assignment, pvc_uid: Option<u64>, start: ContainerStart, faults: &FaultSchedule) -> Self {
        let is_restart = start == ContainerStart::Restart;
        Self {
            assignment,
            pvc_uid,
            state: RunnerState::Serving,
            lease: Lease::for_takeover(faults.clock.monotonic),
            has_lease: false,
            is_work_stopped: false,
            open_calls_may_have_started: is_restart || assignment.instructions.open_calls_may_have_started,
            pending_result: None,
            idle_since: None,
            ran_tools: is_restart,
        }
    }

    /// Whether the runner has a call running, or may still start one.
    pub fn is_serving(&self) -> bool {
        self.state == RunnerState::Serving
    }

    pub fn begin_shutdown(&mut self, outcome: Outcome, faults: &FaultSchedule) {
        if self.is_serving() {
            self.state = RunnerState::Draining { outcome, drained_at: faults.draw_time_after(0..2_000) };
        }
    }

    pub fn run_step(&mut self, api: &mut ApiConnection, max_idle: Millis) -> Option<RunnerEvent> {
        self.renew_lease(api);
        match self.state {
            RunnerState::Serving if self.has_lease => self.serve_calls(api, max_idle),
            RunnerState::Draining { outcome, drained_at } if api.faults.now >= drained_at => {
                self.finish_draining(api, outcome)
            }
            RunnerState::StoppingWork { outcome } => {
                self.is_work_stopped |= self.has_lease && api.send_request(ApiSession::stop_work).is_ok();
                Some(RunnerEvent::Exited(self.build_report(outcome)))
            }
            RunnerState::Serving | RunnerState::Draining { .. } => None,
        }
    }

    fn renew_lease(&mut self, api: &mut ApiConnection) {
        let now = api.faults.clock.monotonic;
        while now >= self.lease.next_heartbeat_at() && (self.has_lease || self.is_serving()) {
            let expected_value = self.lease.expected_last_heartbeat();
            let response = api.send_request(|session, token| session.send_heartbeat(token, expected_value));
            let outcome = match self.lease.apply_result(response, now, now) {
                HeartbeatOutcome::Held => {
                    self.has_lease = true;
                    continue;
                }
                HeartbeatOutcome::Retry => continue,
                HeartbeatOutcome::RecoverableConflict(current) => {
                    self.lease.resume_from(current.last_heartbeat.as_deref().unwrap_or(NO_HEARTBEAT), now);
                    continue;
                }
                HeartbeatOutcome::StopRequested => {
                    (self.has_lease, self.is_work_stopped) = (true, false);
                    return self.begin_shutdown(Outcome::StopRequested, api.faults);
                }
                HeartbeatOutcome::Stopped => {
                    self.is_work_stopped = true;
                    Outcome::StopRequested
                }
                HeartbeatOutcome::Rejected(error) if error.is_unauthorized() => Outcome::TokenRefused,
                HeartbeatOutcome::Rejected(_) | HeartbeatOutcome::Expired | HeartbeatOutcome::Conflict(_) => {
                    Outcome::LeaseLost
                }
            };
            self.has_lease = false;
            self.begin_shutdown(outcome, api.faults);
        }
    }

    fn serve_calls(&mut self, api: &mut ApiConnection, max_idle: Millis) -> Option<RunnerEvent> {
        let faults = api.faults;
        let (turn_state, open_call) = match api.send_request(|session, token| session.get_turn_state(token)) {
            Ok(response) => response,
            Err(error) => {
                if error.is_unauthorized() {
                    self.begin_shutdown(Outcome::TokenRefused, faults);
                }
                return None;
            }
        };
        self.pending_result.take_if(|pending| open_call != Some(pending.call_index));
        let is_in_journal = open_call
            .is_some_and(|index| self.pvc_uid.is_some() && api.session.calls[index].journal_pvc_uid == self.pvc_uid);
        let may_have_started = mem::take(&mut self.open_calls_may_have_started) || is_in_journal;
        self.idle_since = turn_state.is_idle().then(|| self.idle_since.unwrap_or(faults.now));
        let max_idle = if self.assignment.instructions.release_when_idle { 0 } else { max_idle };
        match (open_call, self.pending_result) {
            _ if turn_state == TurnState::SessionEnded => self.begin_shutdown(Outcome::SessionOver, faults),
            (None, _) if self.idle_since.is_some_and(|since| faults.now >= since + max_idle) => {
                self.begin_shutdown(Outcome::Idle, faults);
            }
            (Some(call_index), None) if may_have_started => {
                self.pending_result = Some(PendingResult { call_index, result: CallResult::Interrupted, ready_at: 0 });
            }
            (Some(call_index), None) => {
                api.session.calls[call_index].execution_count += 1;
                api.session.calls[call_index].journal_pvc_uid = self.pvc_uid;
                let ready_at = faults.draw_time_after(0..3_000);
                self.pending_result = Some(PendingResult { call_index, result: CallResult::Served, ready_at });
                self.ran_tools = true;
                return Some(RunnerEvent::CallStarted);
            }
            (_, Some(pending)) if faults.now >= pending.ready_at => {
                self.post_result(api, pending.call_index, pending.result);
            }
            _ => {}
        }
        None
    }

    fn post_result(&mut self, api: &mut ApiConnection, call_index: usize, result: CallResult) {
        if api.send_request(|session, token| session.send_tool_result(token, call_index, result)).is_ok() {
            self.pending_result = None;
        }
    }

    /// Exits, unless the work item must be stopped first. During a turn it is left for the operator to take over.
    fn finish_draining(&mut self, api: &mut ApiConnection, outcome: Outcome) -> Option<RunnerEvent> {
        if self.has_lease {
            if let Some(pending) = self.pending_result {
                self.post_result(api, pending.call_index, CallResult::Interrupted);
            }
            // If this read fails, the previous one decides.
            let response = api.send_request(|session, token| session.get_turn_state(token));
            let is_idle = self.idle_since.is_some() && response.map_or(true, |(turn_state, _)| turn_state.is_idle());
            if is_idle || matches!(outcome, Outcome::SessionOver | Outcome::StopRequested) {
                self.state = RunnerState::StoppingWork { outcome };
                return None;
            }
        }
        Some(RunnerEvent::Exited(self.build_report(outcome)))
    }

    fn build_report(&self, outcome: Outcome) -> Report {
        Report {
            outcome,
            stopped: self.is_work_stopped,
            clean: self.pending_result.is_none() && !self.open_calls_may_have_started,
            ran_tools: self.ran_tools,
            message: String::new(),
            problems: Vec::new(),
        }
    }
}
