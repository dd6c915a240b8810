//! A model of one session and its work item in the Managed Agents API.

use agents_api::{ApiError, Error, Heartbeat, NO_HEARTBEAT, Result, WorkState};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use sandbox_operator::controllers::session::TurnState;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use crate::fault_schedule::{FaultMode, Millis, draw_bool};

pub const SESSION_NAMES: [&str; 2] = ["a", "b"];
pub const SESSION_COUNT: usize = SESSION_NAMES.len();
/// A polled work item is redelivered if it is not acked within this time.
const REDELIVERY_DELAY: Millis = 5_000;

/// One choice for each behaviour that the API's documentation leaves unspecified. `docs/simulator.md` explains them.
#[derive(Clone, Copy, Debug)]
pub struct ProtocolAssumptions {
    ttl: Millis,
    reclaim_after_ack: bool,
    expiry_requeues: bool,
    requeue_resets_lease: bool,
    heartbeat_before_ack: bool,
    second_ack_succeeds: bool,
    stop_requeues_open_calls: bool,
    stop_requeues_raced_message: bool,
    late_stop_ends_next_run: bool,
    stopping_ends_by_itself: bool,
    session_end_stops_work: bool,
    issue_secret: bool,
    token_lifetime: Option<Millis>,
    token_expiry_stops_work: bool,
    token_outlives_run: Millis,
    redelivery_replaces_token: bool,
    pub results_need_lease: bool,
    duplicate_result_is_refused: bool,
    call_timeout: Option<Millis>,
}

impl ProtocolAssumptions {
    /// A fault-free schedule only gets assumptions under which every tool call can be served.
    pub fn generate(mode: FaultMode) -> Self {
        let draw_adverse = |probability| mode == FaultMode::Faulty && draw_bool(probability);
        Self {
            ttl: if fastrand::bool() { 300_000 } else { 30_000 },
            reclaim_after_ack: fastrand::bool(),
            expiry_requeues: fastrand::bool(),
            requeue_resets_lease: fastrand::bool(),
            heartbeat_before_ack: fastrand::bool(),
            second_ack_succeeds: fastrand::bool(),
            stop_requeues_open_calls: fastrand::bool(),
            stop_requeues_raced_message: fastrand::bool(),
            late_stop_ends_next_run: fastrand::bool(),
            stopping_ends_by_itself: fastrand::bool(),
            session_end_stops_work: fastrand::bool(),
            issue_secret: !draw_adverse(0.03),
            token_lifetime: draw_adverse(0.1).then(|| fastrand::u64(1_000..60_000)),
            token_expiry_stops_work: fastrand::bool(),
            token_outlives_run: if fastrand::bool() { 0 } else { 60_000 },
            redelivery_replaces_token: fastrand::bool(),
            results_need_lease: fastrand::bool(),
            duplicate_result_is_refused: fastrand::bool(),
            call_timeout: draw_adverse(0.1).then_some(120_000),
        }
    }
}

/// A session token: an index into the tokens that one [`ApiSession`] has issued.
#[derive(Clone, Copy, Debug)]
pub struct Token(usize);

impl Token {
    pub fn parse(text: &SecretString) -> Self {
        Self(text.expose_secret().parse().expect("a token must be an index"))
    }

    /// Wraps the token in a work secret of the API's format.
    pub fn to_work_secret(self) -> SecretString {
        URL_SAFE_NO_PAD.encode(format!(r#"{{"sessions_token":"{}"}}"#, self.0)).into()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Authorization {
    EnvironmentKey,
    SessionToken(Token),
}

pub struct WorkItem {
    /// `None` if the API issues no work secrets.
    pub token: Option<Token>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallResult {
    Served,
    /// A runner reported that the call may have been started and did not finish.
    Interrupted,
    /// The operator answered for a failing run.
    NoSandbox,
    TimedOut,
}

#[derive(Debug, Default)]
pub struct ToolCall {
    created_at: Millis,
    pub execution_count: u32,
    /// The UID of the PVC whose journal records that the call has started.
    pub journal_pvc_uid: Option<u64>,
    pub result: Option<CallResult>,
}

#[derive(Debug)]
struct Turn {
    remaining_calls: u32,
    has_tool_result: bool,
    /// When the model emits its next tool call or ends the turn.
    generating_until: Millis,
}

#[derive(Debug)]
pub struct ApiSession {
    pub assumptions: ProtocolAssumptions,
    now: Millis,
    pub work_state: WorkState,
    /// How often the work item has been queued.
    run_count: u32,
    /// A poll does not return the queued work item before this time.
    hidden_until: Millis,
    pub acked_at: Millis,
    lease_value: Option<u32>,
    heartbeat_count: u32,
    lease_expires_at: Option<Millis>,
    /// The expiry time of each issued token.
    token_expiry_times: Vec<Millis>,
    current_token_expires_at: Option<Millis>,
    pub is_archived: bool,
    pub was_stopped_during_turn: bool,
    pub calls: Vec<ToolCall>,
    turn: Option<Turn>,
    queued_message_count: u32,
}

fn reject_with<T>(status: u16) -> Result<T> {
    Err(ApiError { status, ..Default::default() }.into())
}

impl ApiSession {
    pub fn new(assumptions: ProtocolAssumptions) -> Self {
        Self {
            assumptions,
            now: 0,
            work_state: WorkState::Queued,
            run_count: 1,
            hidden_until: fastrand::u64(..10_000),
            acked_at: 0,
            lease_value: None,
            heartbeat_count: 0,
            lease_expires_at: None,
            token_expiry_times: Vec::new(),
            current_token_expires_at: None,
            is_archived: false,
            was_stopped_during_turn: false,
            calls: Vec::new(),
            turn: None,
            queued_message_count: 0,
        }
    }

    /// Expires the lease, the token and the open call if they are due, and lets the model continue its turn.
    pub fn advance_to(&mut self, now: Millis) {
        self.now = now;
        if self.lease_expires_at.take_if(|expires_at| now >= *expires_at).is_some() {
            let requeues = match self.work_state {
                WorkState::Starting => true,
                WorkState::Active => self.assumptions.expiry_requeues,
                _ => false,
            };
            if requeues { self.end_run_and_requeue() } else { self.end_run() }
        }
        let has_token_expired = self.current_token_expires_at.take_if(|expires_at| now >= *expires_at).is_some();
        if has_token_expired && self.assumptions.token_expiry_stops_work && self.work_state != WorkState::Queued {
            self.end_run();
        }
        match self.find_open_call() {
            Some(index) => {
                if self.assumptions.call_timeout.is_some_and(|timeout| now >= self.calls[index].created_at + timeout) {
                    self.close_call(index, CallResult::TimedOut);
                }
            }
            None => self.continue_turn(),
        }
    }

    fn continue_turn(&mut self) {
        let Some(turn) = self.turn.as_mut().filter(|turn| self.now >= turn.generating_until) else { return };
        if turn.remaining_calls > 0 {
            turn.remaining_calls -= 1;
            self.calls.push(ToolCall { created_at: self.now, ..Default::default() });
        } else if self.queued_message_count > 0 {
            self.queued_message_count -= 1;
            self.begin_turn();
        } else {
            self.turn = None;
        }
    }

    pub fn send_user_message(&mut self) {
        match self.turn {
            _ if self.is_archived => return,
            Some(_) => self.queued_message_count += 1,
            None => self.begin_turn(),
        }
        if self.work_state == WorkState::Stopped {
            self.queue_work_item();
        }
    }

    pub fn archive_session(&mut self) {
        self.is_archived = true;
        self.turn = None;
        if self.assumptions.session_end_stops_work {
            self.end_run();
        }
    }

    pub fn revoke_tokens(&mut self) {
        self.token_expiry_times.fill(0);
    }

    /// A graceful stop by a third party, which the lease holder learns of at its next heartbeat.
    pub fn request_graceful_stop(&mut self) {
        if matches!(self.work_state, WorkState::Starting | WorkState::Active) {
            self.work_state = WorkState::Stopping;
            self.lease_expires_at = self.assumptions.stopping_ends_by_itself.then_some(self.now + self.assumptions.ttl);
        }
    }

    pub fn has_open_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// Whether a poll would return the work item.
    pub fn has_pollable_work(&self) -> bool {
        self.work_state == WorkState::Queued && self.now >= self.hidden_until
    }

    pub fn poll_work(&mut self) -> Option<WorkItem> {
        if !self.has_pollable_work() {
            return None;
        }
        self.hidden_until = self.now + REDELIVERY_DELAY;
        if self.assumptions.redelivery_replaces_token {
            self.revoke_tokens();
        }
        let token = Token(self.token_expiry_times.len());
        self.current_token_expires_at = self.assumptions.token_lifetime.map(|lifetime| self.now + lifetime);
        self.token_expiry_times.push(self.current_token_expires_at.unwrap_or(Millis::MAX));
        Some(WorkItem { token: self.assumptions.issue_secret.then_some(token) })
    }

    pub fn ack_work(&mut self) -> Result<()> {
        match self.work_state {
            WorkState::Queued => {
                self.work_state = WorkState::Starting;
                self.acked_at = self.now;
                self.lease_expires_at = self.assumptions.reclaim_after_ack.then_some(self.now + self.assumptions.ttl);
                Ok(())
            }
            WorkState::Starting | WorkState::Active if self.assumptions.second_ack_succeeds => Ok(()),
            _ => reject_with(409),
        }
    }

    pub fn send_heartbeat(&mut self, authorization: Authorization, expected_value: &str) -> Result<Heartbeat> {
        self.check_authorization(authorization)?;
        let ttl_seconds = (self.assumptions.ttl / 1000) as f64;
        let value = self.lease_value.map(|value| value.to_string());
        let state = match self.work_state {
            WorkState::Queued => "queued",
            WorkState::Starting => "starting",
            WorkState::Active => "active",
            state => return Ok(Heartbeat { lease_extended: false, state, last_heartbeat: value, ttl_seconds }),
        };
        if expected_value != value.as_deref().unwrap_or(NO_HEARTBEAT) {
            let current_state =
                json!({"state": state, "last_heartbeat": value, "lease_extended": false, "ttl_seconds": ttl_seconds});
            let details = [("current_state", current_state)].into_iter().collect();
            return Err(Error::from(ApiError { status: 412, details, ..Default::default() }));
        }
        if self.work_state == WorkState::Queued && !self.assumptions.heartbeat_before_ack {
            return reject_with(409);
        }
        self.heartbeat_count += 1;
        self.work_state = WorkState::Active;
        self.lease_value = Some(self.heartbeat_count);
        self.lease_expires_at = Some(self.now + self.assumptions.ttl);
        let last_heartbeat = Some(self.heartbeat_count.to_string());
        Ok(Heartbeat { lease_extended: true, state: self.work_state, last_heartbeat, ttl_seconds })
    }

    /// A forced stop. The production client treats a 409 as success, so this never returns one.
    pub fn stop_work(&mut self, authorization: Authorization) -> Result<()> {
        self.check_authorization(authorization)?;
        let is_next_run_queued = self.work_state == WorkState::Queued && self.run_count > 1;
        if is_next_run_queued && !self.assumptions.late_stop_ends_next_run {
            return Ok(());
        }
        let has_raced_with_message = self.turn.as_ref().is_some_and(|turn| !turn.has_tool_result);
        let requeues = (self.assumptions.stop_requeues_open_calls && self.find_open_call().is_some())
            || (self.assumptions.stop_requeues_raced_message && has_raced_with_message);
        if requeues {
            self.end_run_and_requeue()
        } else {
            self.end_run()
        }
        Ok(())
    }

    /// Returns the turn state, and the index of the open tool call.
    pub fn get_turn_state(&self, authorization: Authorization) -> Result<(TurnState, Option<usize>)> {
        self.check_authorization(authorization)?;
        let open_call = self.find_open_call();
        let turn_state = match (open_call, &self.turn) {
            _ if self.is_archived => TurnState::SessionEnded,
            (Some(_), _) => TurnState::AwaitingToolResults,
            (None, Some(_)) => TurnState::Generating,
            (None, None) => TurnState::Idle { since: None },
        };
        Ok((turn_state, open_call))
    }

    pub fn send_tool_result(
        &mut self,
        authorization: Authorization,
        call_index: usize,
        result: CallResult,
    ) -> Result<()> {
        self.check_authorization(authorization)?;
        if self.find_open_call() != Some(call_index) {
            return if self.assumptions.duplicate_result_is_refused { reject_with(409) } else { Ok(()) };
        }
        if self.assumptions.results_need_lease && !matches!(self.work_state, WorkState::Active | WorkState::Stopping) {
            return reject_with(409);
        }
        self.close_call(call_index, result);
        Ok(())
    }

    fn check_authorization(&self, authorization: Authorization) -> Result<()> {
        match authorization {
            Authorization::SessionToken(Token(index)) if self.now >= self.token_expiry_times[index] => reject_with(401),
            _ => Ok(()),
        }
    }

    fn begin_turn(&mut self) {
        self.turn = Some(Turn {
            remaining_calls: fastrand::u32(1..4),
            has_tool_result: false,
            generating_until: self.now + fastrand::u64(..1_500),
        });
    }

    fn queue_work_item(&mut self) {
        self.work_state = WorkState::Queued;
        self.run_count += 1;
        self.hidden_until = 0;
        if self.assumptions.requeue_resets_lease {
            self.lease_value = None;
        }
    }

    fn end_run(&mut self) {
        if self.work_state == WorkState::Stopped {
            return;
        }
        self.work_state = WorkState::Stopped;
        self.lease_expires_at = None;
        self.current_token_expires_at = None;
        self.was_stopped_during_turn |= self.turn.is_some();
        for expires_at in &mut self.token_expiry_times {
            *expires_at = (*expires_at).min(self.now + self.assumptions.token_outlives_run);
        }
    }

    fn end_run_and_requeue(&mut self) {
        if self.work_state != WorkState::Stopped {
            self.end_run();
            self.queue_work_item();
        }
    }

    /// Only the latest tool call can be open, because the model makes one call at a time.
    fn find_open_call(&self) -> Option<usize> {
        self.calls.len().checked_sub(1).filter(|index| self.calls[*index].result.is_none() && !self.is_archived)
    }

    fn close_call(&mut self, index: usize, result: CallResult) {
        self.calls[index].result = Some(result);
        if let Some(turn) = &mut self.turn {
            turn.has_tool_result = true;
            turn.generating_until = self.now + fastrand::u64(..1_500);
        }
    }
}
