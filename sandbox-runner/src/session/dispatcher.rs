//! Starts the tool calls that the session state allows, and tracks them so that each executes at most once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use agents_api::{ConcurrencyKey, SessionState, ToolCall, ToolConcurrency, TurnState};
use runner_protocol::Outcome;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::call_queue::CallQueue;
use super::call_task::{CallAction, CallProgress, CallTask, RunContext};
use super::exit_reason::ExitReason;
use super::idle_timer::{IdlePolicy, IdleTimer, PendingCalls, Phase};
use super::journal::{Journal, OpenCalls};
use super::result_sender::Delivery;
use crate::toolset::{SessionActivity, Toolset};

/// How many calls may be in flight beyond `max_concurrent_calls` because their posts are slow. It bounds the memory of
/// small results, as the tool client's budget bounds that of large ones.
const MAX_SLOW_POST_COUNT: usize = 16;

/// What a run needs before it may execute or answer a call.
pub(crate) struct PreparedRun {
    pub toolset: Toolset,
    pub journal: Journal,
}

/// How a run ended, and the state in which it left the session.
pub(crate) struct RunSummary {
    pub exit_reason: ExitReason,
    /// `None` if the history was never read.
    pub session_state: Option<SessionState>,
    /// `Idle` if the session needs nothing from a worker until its next message.
    pub activity: SessionActivity,
    /// Whether a call that is still open may have started. `None` if the run ended before it was prepared.
    pub open_calls: Option<OpenCalls>,
    pub executed_call_count: usize,
}

pub(super) struct Dispatcher {
    context: Arc<RunContext>,
    pub progress_receiver: UnboundedReceiver<CallProgress>,
    pub idle_timer: IdleTimer,
    /// `None` until the history has been read.
    pub session_state: Option<SessionState>,
    /// `None` until the run is prepared.
    toolset: Option<Arc<Toolset>>,
    tool_concurrency: ToolConcurrency,
    journal: Journal,
    /// The calls that were open when the history was first read.
    initially_open_call_ids: Vec<String>,
    queue: CallQueue<ConcurrencyKey, Arc<ToolCall>>,
    /// `false` if a call may be startable that is neither in flight nor in `queue`.
    is_queue_complete: bool,
    call_tasks: JoinSet<()>,
    in_flight_calls: HashMap<String, InFlightCall>,
    /// The calls for which this run has posted a result. They are never removed, because a subagent's result may not
    /// reach the session state, and the history may lag behind the event stream.
    answered_call_ids: HashSet<String>,
    /// The calls that this run or an earlier one may have started, and that this run has not answered.
    possibly_started_call_ids: HashSet<String>,
    /// The subagent threads that have made a call, and so may have a shell.
    open_thread_ids: HashSet<String>,
    /// The activity that was last passed to the toolset.
    reported_activity: Option<SessionActivity>,
    executed_call_count: usize,
}

struct InFlightCall {
    call: Arc<ToolCall>,
    /// `None` once the call no longer blocks others, because only the post of its result remains.
    concurrency_key: Option<ConcurrencyKey>,
    call_closed: CancellationToken,
}

impl Dispatcher {
    pub fn new(context: Arc<RunContext>, progress_receiver: UnboundedReceiver<CallProgress>) -> Self {
        Self {
            idle_timer: IdleTimer::new(&context.options),
            context,
            progress_receiver,
            session_state: None,
            toolset: None,
            tool_concurrency: ToolConcurrency::default(),
            journal: Journal::default(),
            initially_open_call_ids: Vec::new(),
            queue: CallQueue::new(),
            is_queue_complete: false,
            call_tasks: JoinSet::new(),
            in_flight_calls: HashMap::new(),
            answered_call_ids: HashSet::new(),
            possibly_started_call_ids: HashSet::new(),
            open_thread_ids: HashSet::new(),
            reported_activity: None,
            executed_call_count: 0,
        }
    }

    /// Stores the result of the first history read, which shows the calls that an earlier runner left open.
    pub fn set_initial_state(&mut self, state: SessionState) {
        self.initially_open_call_ids = state.open_calls().map(|call| call.id.clone()).collect();
        self.session_state = Some(state);
    }

    /// Allows calls to start. [`Self::set_initial_state`] must have been called.
    pub fn enable_calls(&mut self, prepared_run: PreparedRun, tool_concurrency: ToolConcurrency) {
        let PreparedRun { toolset, mut journal } = prepared_run;
        let initially_open_call_ids = std::mem::take(&mut self.initially_open_call_ids);
        self.possibly_started_call_ids = journal.take_possibly_started_calls(initially_open_call_ids);
        self.journal = journal;
        self.toolset = Some(Arc::new(toolset));
        self.tool_concurrency = tool_concurrency;
        self.idle_timer.assume_activity();
    }

    /// Cancels the calls that the session has closed, and starts those that it allows. The session state must be
    /// current, or a call could start that another party has already answered.
    pub fn reconcile_calls(&mut self) {
        let (Some(state), Some(toolset)) = (&self.session_state, self.toolset.clone()) else {
            return;
        };
        for (call_id, in_flight) in &self.in_flight_calls {
            if state.is_call_closed(call_id) {
                in_flight.call_closed.cancel();
            }
        }

        let has_call_in_flight = |thread_id: &String| {
            self.in_flight_calls.values().any(|in_flight| in_flight.call.thread_id.as_ref() == Some(thread_id))
        };
        let is_finished = |thread_id: &String| state.is_thread_terminated(thread_id) && !has_call_in_flight(thread_id);
        for thread_id in self.open_thread_ids.extract_if(is_finished) {
            toolset.close_thread(&thread_id);
        }

        let turn_state = state.turn_state();
        self.update_queue(&toolset);
        self.start_queued_calls(&toolset);
        self.report_activity(&toolset, turn_state);
    }

    /// Applies a call task's message. Fails if the session is left waiting for a result that the API rejects.
    pub fn apply_progress(&mut self, progress: CallProgress) -> Result<(), ExitReason> {
        while self.call_tasks.try_join_next().is_some() {}
        match progress {
            CallProgress::ConcurrencyKeyReleased { call_id } => {
                self.release_concurrency_key(&call_id);
                Ok(())
            }
            CallProgress::Finished { call, delivery } => self.finish_call(&call, delivery),
        }
    }

    pub fn get_phase(&self) -> Phase {
        match &self.session_state {
            Some(state) => Phase::new(state.turn_state(), self.get_pending_calls()),
            None => Phase::Working,
        }
    }

    /// Returns the time at which the run should exit if the session stays inactive until then.
    pub fn get_idle_deadline(&self) -> Option<Instant> {
        let is_released = self.context.signals.release.is_cancelled();
        let policy = if is_released { IdlePolicy::ExitAfterTurn } else { IdlePolicy::WaitForMaxIdle };
        self.idle_timer.get_deadline(self.get_phase(), policy).filter(|_| self.is_prepared())
    }

    /// Cancels the running calls, and waits until each result is posted or abandoned.
    pub async fn shut_down(mut self, exit_reason: ExitReason) -> RunSummary {
        let is_idle = self.get_phase() == Phase::Idle && self.unanswered_calls().next().is_none();
        let activity = if is_idle { SessionActivity::Idle } else { SessionActivity::Active };
        let has_session_ended = exit_reason.outcome == Outcome::SessionOver;
        self.context.exiting.cancel();
        if has_session_ended {
            for in_flight in self.in_flight_calls.values() {
                in_flight.call_closed.cancel();
            }
        }
        while self.call_tasks.join_next().await.is_some() {}
        while let Ok(progress) = self.progress_receiver.try_recv() {
            // The call task has logged a rejected result, and the run is exiting already.
            let _ = self.apply_progress(progress);
        }

        let open_calls = self.is_prepared().then(|| {
            let could_repeat_call = !has_session_ended && self.has_open_call_that_may_have_started();
            if could_repeat_call { OpenCalls::MayHaveStarted } else { OpenCalls::NotStarted }
        });
        // After the lease is lost, the next runner may already be writing to the same journal file.
        if open_calls == Some(OpenCalls::NotStarted) && !self.context.signals.abandon.is_cancelled() {
            self.journal.remove_file();
        }
        RunSummary {
            exit_reason,
            session_state: self.session_state,
            activity,
            open_calls,
            executed_call_count: self.executed_call_count,
        }
    }

    fn is_prepared(&self) -> bool {
        self.toolset.is_some()
    }

    /// Refills the queue if the session state's schedule has changed.
    fn update_queue(&mut self, toolset: &Toolset) {
        let Some(state) = &mut self.session_state else { return };
        if state.is_schedule_current() && self.is_queue_complete {
            return;
        }
        let calls = state.startable_calls(self.tool_concurrency, |call| toolset.handles_call(call)).into_iter();
        let waiting_calls = calls
            .filter(|call| !self.answered_call_ids.contains(&call.id) && !self.in_flight_calls.contains_key(&call.id));
        self.queue.replace_calls(waiting_calls.map(|call| (state.concurrency_key(&call, self.tool_concurrency), call)));
        state.mark_schedule_current();
        self.is_queue_complete = true;
    }

    /// Starts the oldest queued call for each concurrency key that is not in use, as far as the limits allow.
    fn start_queued_calls(&mut self, toolset: &Arc<Toolset>) {
        let max_concurrent_calls = self.context.options.max_concurrent_calls;
        while self.queue.count_keys_in_use() < max_concurrent_calls
            && self.in_flight_calls.len() < max_concurrent_calls.saturating_add(MAX_SLOW_POST_COUNT)
            && let Some((concurrency_key, call)) = self.queue.pop_call()
        {
            if self.is_call_closed(&call.id) || !toolset.handles_call(&call) {
                self.queue.release_key(concurrency_key);
            } else {
                self.start_call(toolset.clone(), call, concurrency_key);
            }
        }
    }

    fn is_call_closed(&self, call_id: &str) -> bool {
        self.session_state.as_ref().is_some_and(|state| state.is_call_closed(call_id))
    }

    fn release_concurrency_key(&mut self, call_id: &str) {
        if let Some(key) = self.in_flight_calls.get_mut(call_id).and_then(|in_flight| in_flight.concurrency_key.take())
        {
            self.queue.release_key(key);
        }
    }

    fn start_call(&mut self, toolset: Arc<Toolset>, call: Arc<ToolCall>, concurrency_key: ConcurrencyKey) {
        let is_first_start = self.possibly_started_call_ids.insert(call.id.clone());
        let action = if is_first_start {
            self.journal.record_call(&call.id);
            self.open_thread_ids.extend(call.thread_id.clone());
            self.executed_call_count += 1;
            CallAction::Execute
        } else {
            CallAction::ReportInterrupted
        };
        let call_closed = CancellationToken::new();
        self.in_flight_calls.insert(
            call.id.clone(),
            InFlightCall {
                call: call.clone(),
                concurrency_key: Some(concurrency_key),
                call_closed: call_closed.clone(),
            },
        );
        let task = CallTask { context: self.context.clone(), toolset, call, call_closed, action };
        self.call_tasks.spawn(task.run().in_current_span());
    }

    fn finish_call(&mut self, call: &ToolCall, delivery: Delivery) -> Result<(), ExitReason> {
        self.release_concurrency_key(&call.id);
        self.in_flight_calls.remove(&call.id);
        self.idle_timer.record_activity();
        match delivery {
            Delivery::Refused(error) if error.status() == Some(401) => {
                let message = format!("cannot post a result for call {:?}: {error}", call.id);
                Err(ExitReason::error(Outcome::TokenRefused, message))
            }
            Delivery::Refused(error) if call.thread_id.is_none() => {
                Err(ExitReason::failed(format!("the result of call {:?} is refused: {error}", call.id)))
            }
            // The API rejects a result for a subagent's call that already has one, and the primary thread's history
            // need not show that first result. So a rejection counts as an answer here.
            Delivery::Posted | Delivery::Replaced | Delivery::Refused(_) => {
                self.possibly_started_call_ids.remove(&call.id);
                self.answered_call_ids.insert(call.id.clone());
                Ok(())
            }
            // The call still counts as possibly started, so it is reported as interrupted if the session reopens it.
            Delivery::Closed | Delivery::Abandoned => {
                self.is_queue_complete &= self.is_call_closed(&call.id);
                Ok(())
            }
        }
    }

    /// Tells the toolset when the session pauses or resumes.
    fn report_activity(&mut self, toolset: &Toolset, turn_state: TurnState) {
        // `Phase::Waiting` is not the criterion, because it also holds for an instant after each result.
        let pending_calls = self.get_pending_calls();
        let is_idle =
            pending_calls == PendingCalls::OnlyExternal || Phase::new(turn_state, pending_calls) == Phase::Idle;
        let activity = if is_idle { SessionActivity::Idle } else { SessionActivity::Active };
        if self.reported_activity.replace(activity) != Some(activity) {
            toolset.set_session_activity(activity);
        }
    }

    /// When no call is in flight, an unanswered custom call is one that the application must answer. Any other call
    /// that the toolset does not handle is executed by the API itself, so the session waits for no other party.
    fn get_pending_calls(&self) -> PendingCalls {
        let has_unconfirmed_call =
            || self.session_state.iter().flat_map(SessionState::unconfirmed_calls).next().is_some();
        if !self.in_flight_calls.is_empty() {
            PendingCalls::InFlight
        } else if self.unanswered_calls().any(|call| call.is_custom()) || has_unconfirmed_call() {
            PendingCalls::OnlyExternal
        } else {
            PendingCalls::None
        }
    }

    fn has_open_call_that_may_have_started(&self) -> bool {
        self.open_calls().any(|call| {
            // The next runner would not see this run's result for a subagent's call, and would execute the call again.
            let has_invisible_result = call.thread_id.is_some() && self.answered_call_ids.contains(&call.id);
            has_invisible_result || self.possibly_started_call_ids.contains(&call.id)
        })
    }

    fn open_calls(&self) -> impl Iterator<Item = &Arc<ToolCall>> {
        self.session_state.iter().flat_map(SessionState::open_calls)
    }

    fn unanswered_calls(&self) -> impl Iterator<Item = &Arc<ToolCall>> {
        self.open_calls().filter(|call| !self.answered_call_ids.contains(&call.id))
    }
}
