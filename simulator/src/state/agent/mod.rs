//! The scripted agent, which executes a turn's steps and emits the events that a model's turn would.
//!
//! It runs under the lock of the request that unblocks it, so the next tool call is on the event stream before the
//! server responds to the request that sent the previous result.

mod status_events;
mod tool_calls;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::records::Turn;
use super::script::{EndReason, Step};
use super::server_state::{ServerState, Timers};
use super::session::{Session, SessionStatus, Thread, ThreadState};
use super::webhooks::WebhookEndpoint;
use crate::clock::Time;
use crate::error::Result;
use crate::id::generate_id;
use crate::switches::Switches;

const PRIMARY_THREAD_INDEX: usize = 0;

/// A session, together with the parts of the server's state that its agent needs.
pub struct ScriptedAgent<'a> {
    pub session: &'a mut Session,
    pub switches: &'a Switches,
    webhook: Option<&'a Arc<WebhookEndpoint>>,
    timers: &'a Timers,
}

impl ServerState {
    pub fn get_scripted_agent(&mut self, session_id: &str) -> Result<ScriptedAgent<'_>> {
        let session = self.sessions.get_mut(session_id)?;
        let environment = self.environments.get(&session.environment_id)?;
        Ok(ScriptedAgent {
            session,
            switches: &environment.switches,
            webhook: environment.webhook.as_ref(),
            timers: &self.timers,
        })
    }
}

impl ScriptedAgent<'_> {
    /// Queues the turn for a user message. It starts after all earlier turns have ended.
    pub fn enqueue_turn(&mut self, message_id: String, script: Vec<Step>) {
        self.session.queued_scripts.push_back(script);
        self.session.turns.push(Turn {
            id: message_id,
            sent_at: Time::now(),
            ended_at: None,
            stop_reason: None,
            call_indices: 0..0,
        });
    }

    /// Executes steps until no thread can run, and then emits the status events that list the open calls.
    pub fn run_until_blocked(&mut self) {
        while self.session.is_in_turn() || self.try_start_turn() {
            match (0..self.session.threads.len()).find(|&thread_index| self.is_runnable(thread_index)) {
                Some(thread_index) => self.execute_step(thread_index),
                None => return self.emit_requires_action(),
            }
        }
    }

    /// Ends a subagent's thread, or the primary thread if `thread_id` is `None`, together with its descendants. Their
    /// open calls get an error result.
    pub fn interrupt_thread(&mut self, thread_id: Option<&str>) {
        let session = &*self.session;
        let is_target = |thread: &Thread| {
            thread.state != ThreadState::Finished
                && thread_id.is_none_or(|id| session.thread_ids_by_agent_name[&thread.agent_name] == id)
        };
        let Some(target_index) = session.threads.iter().position(is_target) else {
            return;
        };
        for thread_index in self.collect_subtree(target_index) {
            for call_index in self.session.threads[thread_index].open_call_indices.clone() {
                self.close_call_as_server(call_index, Err("The tool call was interrupted."));
            }
        }
        self.end_thread(target_index, EndReason::EndTurn);
    }

    /// Ends the session with a `session.status_terminated` event.
    pub fn terminate_session(&mut self) {
        self.session.history.emit_event(json!({"type": "session.status_terminated"}));
        self.mark_session_terminated();
        self.send_webhook("session.status_terminated");
    }

    /// Ends the session without an event, as archiving does.
    pub fn mark_session_terminated(&mut self) {
        let session = &mut *self.session;
        session.status = SessionStatus::Terminated;
        session.threads.clear();
        session.queued_scripts.clear();
        for turn in session.turns.iter_mut().rev().take_while(|turn| turn.ended_at.is_none()) {
            turn.ended_at = Some(Time::now());
            turn.stop_reason = Some(EndReason::Terminated.as_str().to_owned());
        }
        session.turn_ended.notify_waiters();
    }

    /// Starts the next queued turn. Returns `false` if there is none.
    fn try_start_turn(&mut self) -> bool {
        let Some(script) = self.session.queued_scripts.pop_front() else {
            return false;
        };
        self.add_thread("primary".to_owned(), None, script);
        let first_call_index = self.session.calls.len();
        self.current_turn_mut().call_indices = first_call_index..first_call_index;
        true
    }

    fn current_turn_mut(&mut self) -> &mut Turn {
        let turn_index = self.session.current_turn_index().expect("threads run only during a turn");
        &mut self.session.turns[turn_index]
    }

    fn add_thread(&mut self, agent_name: String, parent_index: Option<usize>, steps: Vec<Step>) {
        let session = &mut *self.session;
        if !session.thread_ids_by_agent_name.contains_key(&agent_name) {
            let thread_id = generate_id("sthr");
            if parent_index.is_some() {
                session.history.emit_event(json!({
                    "type": "session.thread_created", "session_thread_id": thread_id, "agent_name": agent_name,
                }));
            }
            session.thread_ids_by_agent_name.insert(agent_name.clone(), thread_id);
        }
        session.threads.push(Thread {
            agent_name,
            parent_index,
            remaining_steps: steps.into(),
            open_call_indices: BTreeSet::new(),
            state: ThreadState::Ready,
            idle_call_ids: Some(Vec::new()),
        });
    }

    fn is_runnable(&self, thread_index: usize) -> bool {
        let threads = &self.session.threads;
        match threads[thread_index].state {
            ThreadState::Ready => true,
            ThreadState::AwaitingCalls => threads[thread_index].open_call_indices.is_empty(),
            ThreadState::AwaitingSubagents => threads
                .iter()
                .filter(|thread| thread.parent_index == Some(thread_index))
                .all(|child| child.state == ThreadState::Finished),
            ThreadState::Paused | ThreadState::Finished => false,
        }
    }

    fn execute_step(&mut self, thread_index: usize) {
        self.emit_running_status(thread_index);
        let thread = &mut self.session.threads[thread_index];
        let next_state = match thread.remaining_steps.pop_front() {
            None if !thread.open_call_indices.is_empty() => ThreadState::AwaitingCalls,
            None => return self.end_thread(thread_index, EndReason::EndTurn),
            Some(Step::End(reason)) => return self.end_thread(thread_index, reason),
            Some(Step::Call(spec)) => {
                self.emit_tool_call(thread_index, spec);
                ThreadState::AwaitingCalls
            }
            Some(Step::Parallel(specs)) => {
                for spec in specs {
                    self.emit_tool_call(thread_index, spec);
                }
                ThreadState::AwaitingCalls
            }
            Some(Step::Start(spec)) => {
                self.emit_tool_call(thread_index, spec);
                ThreadState::Ready
            }
            Some(Step::Pause(duration)) => {
                self.schedule_in_turn(duration.0, move |agent| agent.resume_thread(thread_index));
                ThreadState::Paused
            }
            Some(Step::Say(text)) => {
                let content = json!([{"type": "text", "text": text}]);
                self.session.history.emit_event(json!({"type": "agent.message", "content": content}));
                ThreadState::Ready
            }
            Some(Step::Emit(event)) => {
                self.session.history.emit_event(event.into());
                ThreadState::Ready
            }
            Some(Step::Threads(subagents)) => {
                for subagent in subagents {
                    self.add_thread(subagent.name, Some(thread_index), subagent.steps);
                }
                ThreadState::AwaitingSubagents
            }
        };
        self.session.threads[thread_index].state = next_state;
    }

    fn resume_thread(&mut self, thread_index: usize) {
        let state = &mut self.session.threads[thread_index].state;
        if *state == ThreadState::Paused {
            *state = ThreadState::Ready;
            self.run_until_blocked();
        }
    }

    /// Returns `root_index` and the indices of its unfinished descendants, parents before their children.
    fn collect_subtree(&self, root_index: usize) -> Vec<usize> {
        let mut subtree = vec![root_index];
        for (index, thread) in self.session.threads.iter().enumerate() {
            let is_descendant = thread.parent_index.is_some_and(|parent_index| subtree.contains(&parent_index));
            if is_descendant && thread.state != ThreadState::Finished {
                subtree.push(index);
            }
        }
        subtree
    }

    /// Ends a thread and its descendants. Ending the primary thread ends the turn.
    fn end_thread(&mut self, root_index: usize, reason: EndReason) {
        let stop_reason = json!({"type": reason.as_str()});
        for thread_index in self.collect_subtree(root_index).into_iter().rev() {
            let thread = &mut self.session.threads[thread_index];
            thread.state = ThreadState::Finished;
            thread.open_call_indices.clear();
            match reason {
                EndReason::Terminated => self.emit_thread_status(thread_index, "terminated", None),
                _ => self.emit_thread_status(thread_index, "idle", Some(stop_reason.clone())),
            }
        }
        if root_index != PRIMARY_THREAD_INDEX {
            return;
        }
        if reason == EndReason::Terminated {
            return self.terminate_session();
        }
        self.emit_session_idle(stop_reason);
        let turn = self.current_turn_mut();
        turn.ended_at = Some(Time::now());
        turn.stop_reason = Some(reason.as_str().to_owned());
        self.session.threads.clear();
        self.session.turn_ended.notify_waiters();
    }

    /// Runs `action` after `delay`, if the current turn is still in progress then.
    fn schedule_in_turn(&self, delay: Duration, action: impl FnOnce(&mut ScriptedAgent) + Send + 'static) {
        let session_id = self.session.id.clone();
        let turn_index = self.session.current_turn_index();
        self.timers.schedule(delay, move |state| {
            let mut agent = state.get_scripted_agent(&session_id)?;
            if agent.session.current_turn_index() == turn_index {
                action(&mut agent);
            }
            Ok(())
        });
    }
}
