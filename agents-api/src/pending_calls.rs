//! The tool calls of a session that have no result.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::event::{ConfirmationResult, Permission, ToolCall};

/// Whether the session waits for the result of a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum WaitState {
    /// No event has shown yet whether the server accepted the call or rejected it.
    #[default]
    Unknown,
    Awaited,
    NotAwaited,
}

/// A tool call that has no result.
#[derive(Clone, Debug, Default)]
pub(crate) struct PendingCall {
    pub id: String,
    /// `None` while only a confirmation or a `requires_action` event has referred to the id.
    pub call: Option<Arc<ToolCall>>,
    pub wait_state: WaitState,
    /// The first confirmation. Later ones are ignored.
    pub confirmation: Option<ConfirmationResult>,
    /// The call's thread exhausted its retries. The call must not start, but the server still accepts its result.
    pub thread_exhausted_retries: bool,
    /// The sequence number of the last `requires_action` event that listed the call, or zero if none did.
    pub last_listed_sequence: usize,
}

impl PendingCall {
    fn permission(&self) -> Option<Permission> {
        self.call.as_ref()?.permission
    }

    pub fn is_on_thread(&self, thread_id: &str) -> bool {
        self.call.as_ref().is_some_and(|call| call.thread_id.as_deref() == Some(thread_id))
    }

    pub fn is_denied(&self) -> bool {
        self.confirmation == Some(ConfirmationResult::Deny) || self.permission() == Some(Permission::Deny)
    }

    pub fn is_open(&self) -> bool {
        self.wait_state == WaitState::Awaited && !self.thread_exhausted_retries && !self.is_denied()
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.confirmation.is_none() && self.permission() == Some(Permission::Ask)
    }

    /// Whether the call cannot start yet, but a later event may allow it to.
    pub fn is_undecided(&self) -> bool {
        (self.wait_state == WaitState::Unknown && !self.is_denied()) || (self.is_open() && self.is_unconfirmed())
    }
}

/// Calls in insertion order, with an index by id, so that finding or removing one does not scan the others.
#[derive(Clone, Debug, Default)]
pub(crate) struct PendingCalls {
    calls_by_position: BTreeMap<usize, PendingCall>,
    positions_by_id: HashMap<String, usize>,
}

impl PendingCalls {
    pub fn iter(&self) -> impl Iterator<Item = &PendingCall> {
        self.calls_by_position.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut PendingCall> {
        self.calls_by_position.values_mut()
    }

    pub fn get_mut(&mut self, call_id: &str) -> Option<&mut PendingCall> {
        self.calls_by_position.get_mut(self.positions_by_id.get(call_id)?)
    }

    /// Appends `call`, whose id must not be present.
    pub fn push(&mut self, call: PendingCall) {
        let position = self.calls_by_position.last_key_value().map_or(0, |(position, _)| position + 1);
        self.positions_by_id.insert(call.id.clone(), position);
        self.calls_by_position.insert(position, call);
    }

    pub fn remove(&mut self, call_id: &str) -> Option<PendingCall> {
        self.calls_by_position.remove(&self.positions_by_id.remove(call_id)?)
    }

    /// Removes and returns the calls that satisfy `predicate`.
    pub fn remove_if(&mut self, predicate: impl Fn(&PendingCall) -> bool) -> Vec<PendingCall> {
        let removed_calls = self.calls_by_position.extract_if(.., |_, call| predicate(call)).map(|(_, call)| call);
        removed_calls.inspect(|call| _ = self.positions_by_id.remove(&call.id)).collect()
    }
}
