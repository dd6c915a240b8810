//! Folds a session's events into its open tool calls and the state of its turn. Does no I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;

use crate::event::{Event, EventKind, StopReason, ToolCall};
use crate::pending_calls::{PendingCall, PendingCalls, WaitState};

/// The state of the turn, according to the newest session status event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TurnState {
    /// There has been no status event.
    #[default]
    NotStarted,
    /// The agent is processing a turn.
    Running,
    /// The session waits for tool results or confirmations.
    RequiresAction,
    /// The turn ended. A subagent may still be running, so check the session's status before relying on this.
    Ended,
}

/// Whether one thread may run several tool calls concurrently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ToolConcurrency {
    /// Each thread's calls run one at a time, in order.
    #[default]
    Sequential,
    /// The session has `async_tools` enabled, so a thread's calls to different tools may run concurrently.
    Async,
}

/// Tool calls with equal keys must run sequentially.
#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct ConcurrencyKey {
    thread_id: Option<String>,
    /// With async tools, the resource to which the call needs exclusive access within its thread.
    exclusive_resource: Option<String>,
}

/// The state of a session that a worker derives from its events.
#[derive(Clone, Debug, Default)]
pub struct SessionState {
    applied_event_ids: HashSet<String>,
    answered_call_ids: HashSet<String>,
    /// The calls that have no result, oldest first.
    pending_calls: PendingCalls,
    /// Subagents' calls that had no result when their thread's turn ended, by id. Their results may never appear in the
    /// session's stream, so they accumulate. They are stored separately to keep scans of `pending_calls` short.
    abandoned_calls: HashMap<String, PendingCall>,
    /// The threads that have sent a status event, by id.
    threads: HashMap<String, ThreadState>,
    turn_state: TurnState,
    idle_since: Option<Timestamp>,
    has_ended: bool,
    coverage: HistoryCoverage,
    is_schedule_current: bool,
}

/// How much of a session's history a state or a list of events covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum HistoryCoverage {
    /// It starts at the session's first event.
    #[default]
    Complete,
    /// It omits earlier events.
    Partial,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ThreadState {
    Alive,
    Terminated,
}

impl SessionState {
    /// Creates an empty state, to which events with this `coverage` will be applied.
    pub(crate) fn with_coverage(coverage: HistoryCoverage) -> Self {
        Self { coverage, ..Self::default() }
    }

    /// Applies the next event. Returns `false` if it is a duplicate or is [irrelevant](EventKind::Other) to a worker.
    pub fn apply_event(&mut self, event: Event) -> bool {
        if matches!(event.kind, EventKind::Other) || !self.applied_event_ids.insert(event.id) {
            return false;
        }
        // These two types follow every call, so their handlers determine whether they change the schedule.
        self.is_schedule_current &= matches!(
            event.kind,
            EventKind::ToolResult { .. } | EventKind::SessionIdle(StopReason::RequiresAction { .. })
        );
        match event.kind {
            EventKind::ToolCall(call) => self.add_call(call),
            EventKind::ToolResult { call_id } => {
                let was_undecided = self.remove_call(&call_id).is_some_and(|pending| pending.is_undecided());
                self.is_schedule_current &= !was_undecided;
                self.answered_call_ids.insert(call_id);
            }
            EventKind::ToolConfirmation { call_id, result } => {
                self.update_call(&call_id, |pending| pending.confirmation = pending.confirmation.or(Some(result)));
            }
            EventKind::SessionIdle(reason) => self.apply_session_idle(&reason, event.processed_at),
            EventKind::SessionRunning => {
                self.turn_state = TurnState::Running;
                self.idle_since = None;
            }
            EventKind::SessionEnded => self.has_ended = true,
            EventKind::ThreadRunning { thread_id } => {
                self.threads.insert(thread_id, ThreadState::Alive);
            }
            EventKind::ThreadIdle { thread_id, reason } => {
                self.apply_thread_stop(&thread_id, &reason, event.processed_at);
                self.threads.insert(thread_id, ThreadState::Alive);
            }
            EventKind::ThreadTerminated { thread_id } => {
                self.apply_thread_stop(&thread_id, &StopReason::TurnEnded, event.processed_at);
                self.threads.insert(thread_id, ThreadState::Terminated);
            }
            EventKind::Other => {}
        }
        true
    }

    /// The state of the current turn.
    pub fn turn_state(&self) -> TurnState {
        self.turn_state
    }

    /// When the turn ended, or when a thread last stopped after that. `None` unless the turn has ended.
    pub fn idle_since(&self) -> Option<Timestamp> {
        self.idle_since
    }

    /// Whether an event reported that the session was terminated or deleted. Archiving a session emits no event.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The calls that the session waits for and that need only a result, oldest first.
    pub fn open_calls(&self) -> impl Iterator<Item = &Arc<ToolCall>> {
        self.awaited_calls().filter(|(pending, _)| !pending.is_unconfirmed()).map(|(_, call)| call)
    }

    /// The calls that the session waits for and that need a confirmation first, oldest first.
    pub fn unconfirmed_calls(&self) -> impl Iterator<Item = &Arc<ToolCall>> {
        self.awaited_calls().filter(|(pending, _)| pending.is_unconfirmed()).map(|(_, call)| call)
    }

    /// The open calls that satisfy `is_served` and are not blocked by an earlier undecided call, oldest first.
    pub fn startable_calls(
        &self,
        concurrency: ToolConcurrency,
        is_served: impl Fn(&ToolCall) -> bool,
    ) -> Vec<Arc<ToolCall>> {
        // For each thread, the greatest `last_listed_sequence` of its undecided calls. Those calls block the thread's
        // later calls, until a newer `requires_action` event lists a later call and omits them.
        let mut blocking_sequences = HashMap::new();
        let mut startable_calls = Vec::new();
        for pending in self.pending_calls.iter() {
            let Some(call) = pending.call.as_ref().filter(|call| is_served(call)) else {
                continue;
            };
            if pending.is_undecided() {
                if concurrency == ToolConcurrency::Sequential && self.thread_reports_status(call) {
                    let sequence = blocking_sequences.entry(&call.thread_id).or_insert(0);
                    *sequence = pending.last_listed_sequence.max(*sequence);
                }
            } else if pending.is_open()
                && !self.is_on_terminated_thread(call)
                && blocking_sequences
                    .get(&call.thread_id)
                    .is_none_or(|&sequence| sequence < pending.last_listed_sequence)
            {
                startable_calls.push(call.clone());
            }
        }
        startable_calls
    }

    /// Whether [`Self::startable_calls`] has, since [`Self::mark_schedule_current`], at most lost calls that are now
    /// [closed](Self::is_call_closed). If so, a caller need not scan every open call again.
    pub fn is_schedule_current(&self) -> bool {
        self.is_schedule_current
    }

    /// Records that the caller has stored the current result of [`Self::startable_calls`].
    pub fn mark_schedule_current(&mut self) {
        self.is_schedule_current = true;
    }

    /// The key that determines which other calls `call` must not run concurrently with.
    pub fn concurrency_key(&self, call: &ToolCall, concurrency: ToolConcurrency) -> ConcurrencyKey {
        // A thread that sends no status events belongs to a grader, which never has async tools.
        let is_async = concurrency == ToolConcurrency::Async && self.thread_reports_status(call);
        let exclusive_resource = is_async.then(|| match call.name.as_str() {
            _ if call.is_custom() => call.id.clone(),
            "edit" => "write".to_owned(),
            name => name.to_owned(),
        });
        ConcurrencyKey { thread_id: call.thread_id.clone(), exclusive_resource }
    }

    /// Whether the session no longer accepts a result for `call_id`.
    pub fn is_call_closed(&self, call_id: &str) -> bool {
        self.answered_call_ids.contains(call_id) || self.abandoned_calls.contains_key(call_id)
    }

    /// Whether the thread's newest status is terminated. Input that arrives later can make it run again.
    pub fn is_thread_terminated(&self, thread_id: &str) -> bool {
        self.threads.get(thread_id) == Some(&ThreadState::Terminated)
    }

    /// Whether an event refers to a call or a thread that precedes the part of the history that was read.
    /// [`Client::update_session_state`](crate::Client::update_session_state) then reads the rest.
    pub fn needs_earlier_history(&self) -> bool {
        self.coverage == HistoryCoverage::Partial
            && self.pending_calls.iter().any(|pending| {
                pending.is_open() && pending.call.as_ref().is_none_or(|call| !self.thread_reports_status(call))
            })
    }

    pub(crate) fn has_applied(&self, event: &Event) -> bool {
        self.applied_event_ids.contains(&event.id)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.applied_event_ids.is_empty()
    }

    fn awaited_calls(&self) -> impl Iterator<Item = (&PendingCall, &Arc<ToolCall>)> {
        self.pending_calls
            .iter()
            .filter(|pending| pending.is_open())
            .filter_map(|pending| Some((pending, pending.call.as_ref()?)))
            .filter(|(_, call)| !self.is_on_terminated_thread(call))
    }

    /// Whether `call` is on the primary thread, or on a thread that has sent a status event.
    fn thread_reports_status(&self, call: &ToolCall) -> bool {
        call.thread_id.as_ref().is_none_or(|thread_id| self.threads.contains_key(thread_id))
    }

    fn is_on_terminated_thread(&self, call: &ToolCall) -> bool {
        call.thread_id.as_ref().is_some_and(|thread_id| self.is_thread_terminated(thread_id))
    }

    fn add_call(&mut self, call: Arc<ToolCall>) {
        if self.answered_call_ids.contains(&call.id) {
            return;
        }
        let mut pending = self.remove_call(&call.id).unwrap_or_default();
        // The server may have rejected a call that has neither a permission nor a thread. Such a call becomes awaited
        // only when a `requires_action` event lists it, which never happens for a rejected call.
        if call.permission.is_some() || call.thread_id.is_some() {
            pending.wait_state = WaitState::Awaited;
        }
        self.pending_calls.push(PendingCall { id: call.id.clone(), call: Some(call), ..pending });
    }

    fn apply_session_idle(&mut self, reason: &StopReason, processed_at: Option<Timestamp>) {
        if let StopReason::RequiresAction { event_ids } = reason {
            self.turn_state = TurnState::RequiresAction;
            self.idle_since = None;
            return self.mark_awaited(event_ids);
        }
        self.turn_state = TurnState::Ended;
        self.idle_since = processed_at;
        let accepts_results = *reason == StopReason::RetriesExhausted;
        // Drop the placeholders for ids whose call event never arrived. They belong to tools that run on the server.
        self.pending_calls
            .remove_if(|pending| !accepts_results && pending.call.is_none() && pending.confirmation.is_none());
        for pending in self.pending_calls.iter_mut() {
            if !accepts_results || pending.wait_state != WaitState::Awaited {
                pending.wait_state = WaitState::NotAwaited;
            }
        }
    }

    fn apply_thread_stop(&mut self, thread_id: &str, reason: &StopReason, processed_at: Option<Timestamp>) {
        if self.turn_state == TurnState::Ended {
            self.idle_since = self.idle_since.max(processed_at);
        }
        let awaited_ids: &[String] = match reason {
            StopReason::RetriesExhausted => {
                for pending in self.pending_calls.iter_mut().filter(|pending| pending.is_on_thread(thread_id)) {
                    pending.thread_exhausted_retries = true;
                }
                return;
            }
            StopReason::RequiresAction { event_ids } => event_ids,
            StopReason::TurnEnded => &[],
        };
        let awaited_id_set: HashSet<_> = awaited_ids.iter().collect();
        let unlisted_calls = self
            .pending_calls
            .remove_if(|pending| pending.is_on_thread(thread_id) && !awaited_id_set.contains(&pending.id));
        self.abandoned_calls.extend(unlisted_calls.into_iter().map(|pending| (pending.id.clone(), pending)));
        for call_id in awaited_ids {
            if let Some(pending) = self.abandoned_calls.remove(call_id) {
                self.pending_calls.push(pending);
            }
            if let Some(pending) = self.pending_calls.get_mut(call_id) {
                pending.thread_exhausted_retries = false;
            }
        }
        self.mark_awaited(awaited_ids);
    }

    /// Records that the event that is being applied lists `call_ids` under `requires_action`.
    fn mark_awaited(&mut self, call_ids: &[String]) {
        let sequence = self.applied_event_ids.len();
        // Listing a call that is already awaited matters only to the calls that an undecided call blocks.
        let mut has_effect = self.pending_calls.iter().any(PendingCall::is_undecided);
        for call_id in call_ids {
            self.update_call(call_id, |pending| {
                has_effect |= pending.wait_state != WaitState::Awaited;
                pending.wait_state = WaitState::Awaited;
                pending.last_listed_sequence = sequence;
            });
        }
        self.is_schedule_current &= !has_effect;
    }

    /// Applies `update` to the entry for `call_id`, or to a new placeholder. Does nothing if the call has a result.
    fn update_call(&mut self, call_id: &str, update: impl FnOnce(&mut PendingCall)) {
        if let Some(pending) = self.pending_calls.get_mut(call_id).or_else(|| self.abandoned_calls.get_mut(call_id)) {
            update(pending);
        } else if !self.answered_call_ids.contains(call_id) {
            let mut placeholder = PendingCall { id: call_id.to_owned(), ..PendingCall::default() };
            update(&mut placeholder);
            self.pending_calls.push(placeholder);
        }
    }

    fn remove_call(&mut self, call_id: &str) -> Option<PendingCall> {
        self.pending_calls.remove(call_id).or_else(|| self.abandoned_calls.remove(call_id))
    }
}
