//! Session events, reduced to the fields that determine which tool calls to run. Tool output is never retained.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// The tools of the agent toolset that run on the worker.
pub const BUILTIN_TOOLS: [&str; 6] = ["bash", "read", "write", "edit", "glob", "grep"];

/// An event from a session's history or stream.
#[derive(Clone, Debug)]
pub struct Event {
    /// The id of the event, or an empty string if it has none.
    pub id: String,
    /// When the server processed the event. `None` while a user event is still queued.
    pub processed_at: Option<Timestamp>,
    /// The type of the event, with its fields.
    pub kind: EventKind,
}

/// The types of event that a worker distinguishes.
#[derive(Clone, Debug)]
pub enum EventKind {
    /// The agent called a tool.
    ToolCall(Arc<ToolCall>),
    /// A worker, the application or the server provided the result of a tool call.
    ToolResult {
        /// The [`ToolCall::id`] of the call.
        call_id: String,
    },
    /// The application allowed or denied a tool call.
    ToolConfirmation {
        /// The [`ToolCall::id`] of the call.
        call_id: String,
        /// The application's decision.
        result: ConfirmationResult,
    },
    /// The session became idle.
    SessionIdle(StopReason),
    /// The session is running or rescheduled, or has an unrecognized status.
    SessionRunning,
    /// The session was terminated or deleted.
    SessionEnded,
    /// A subagent's thread is running or rescheduled.
    ThreadRunning {
        /// The id of the thread.
        thread_id: String,
    },
    /// A subagent's thread became idle.
    ThreadIdle {
        /// The id of the thread.
        thread_id: String,
        /// Why the thread became idle.
        reason: StopReason,
    },
    /// A subagent's thread was terminated.
    ThreadTerminated {
        /// The id of the thread.
        thread_id: String,
    },
    /// An event of any other type, or one that lacks a field that its type requires.
    Other,
}

/// Why a session or a thread became idle.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(from = "RawStopReason")]
pub enum StopReason {
    /// It waits for tool results or confirmations.
    RequiresAction {
        /// The ids of the tool calls that it waits for.
        event_ids: Vec<String>,
    },
    /// The turn ended, but the server still accepts results for its open calls.
    RetriesExhausted,
    /// `end_turn`, or an unrecognized reason.
    TurnEnded,
}

/// A flat struct, because serde would buffer each of the `event_ids` of an internally tagged enum.
#[derive(Deserialize)]
struct RawStopReason {
    #[serde(rename = "type")]
    kind: String,
    event_ids: Option<Vec<String>>,
}

impl From<RawStopReason> for StopReason {
    fn from(RawStopReason { kind, event_ids }: RawStopReason) -> Self {
        match kind.as_str() {
            "requires_action" => Self::RequiresAction { event_ids: event_ids.unwrap_or_default() },
            "retries_exhausted" => Self::RetriesExhausted,
            _ => Self::TurnEnded,
        }
    }
}

/// The agent's request to run a tool.
#[derive(Clone, Debug)]
pub struct ToolCall {
    /// The id of the call's event.
    pub id: String,
    /// The name of the tool.
    pub name: String,
    /// The arguments as JSON, not validated against the tool's schema.
    pub input: Box<RawValue>,
    /// Who defines the tool.
    pub kind: ToolKind,
    /// The event's `evaluated_permission`.
    pub permission: Option<Permission>,
    /// The thread that made the call, or `None` for the primary thread.
    pub thread_id: Option<String>,
}

impl ToolCall {
    /// Whether this calls one of [`BUILTIN_TOOLS`], and not a custom tool with the same name.
    pub fn is_builtin(&self) -> bool {
        self.kind == ToolKind::AgentToolset && BUILTIN_TOOLS.contains(&self.name.as_str())
    }

    /// Whether this calls a tool that the application declared.
    pub fn is_custom(&self) -> bool {
        self.kind == ToolKind::Custom
    }
}

/// Who defines a tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolKind {
    /// Anthropic's agent toolset, which also has tools that run on the server (`agent.tool_use`).
    AgentToolset,
    /// The application (`agent.custom_tool_use`).
    Custom,
}

/// The result of evaluating the agent's permission policy for a tool call.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Permission {
    /// The call may run.
    Allow,
    /// The call must not run.
    Deny,
    /// The call needs a confirmation. An unrecognized value is treated the same way.
    #[serde(other)]
    Ask,
}

/// The application's decision on a tool call that needs a confirmation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfirmationResult {
    /// The call may run.
    Allow,
    /// The call must not run. Any value other than `allow` is a denial.
    Deny,
}

/// The union of the fields of all relevant event types. Each stays unparsed until the type is known, because a new
/// event type may use the same field name for a value with another structure.
#[derive(Deserialize)]
struct RawEvent<'a> {
    #[serde(borrow, rename = "type")]
    event_type: RawField<'a>,
    id: RawField<'a>,
    processed_at: RawField<'a>,
    name: RawField<'a>,
    input: RawField<'a>,
    evaluated_permission: RawField<'a>,
    session_thread_id: RawField<'a>,
    tool_use_id: RawField<'a>,
    custom_tool_use_id: RawField<'a>,
    result: RawField<'a>,
    stop_reason: RawField<'a>,
}

type RawField<'a> = Option<&'a RawValue>;

fn parse_field<'a, T: Deserialize<'a>>(field: RawField<'a>) -> Option<T> {
    serde_json::from_str(field?.get()).ok()
}

impl RawEvent<'_> {
    /// Returns `None` if the type is irrelevant to a worker, or if the event lacks a field that its type requires.
    fn parse_kind(&self, event_id: &str) -> Option<EventKind> {
        let event_type: String = parse_field(self.event_type)?;
        Some(match event_type.as_str() {
            "session.status_terminated" | "session.deleted" => EventKind::SessionEnded,
            _ if event_id.is_empty() => return None,
            "agent.tool_use" => self.parse_tool_call(event_id, ToolKind::AgentToolset)?,
            "agent.custom_tool_use" => self.parse_tool_call(event_id, ToolKind::Custom)?,
            "user.tool_result" | "agent.tool_result" => {
                EventKind::ToolResult { call_id: parse_field(self.tool_use_id)? }
            }
            "user.custom_tool_result" => EventKind::ToolResult { call_id: parse_field(self.custom_tool_use_id)? },
            "user.tool_confirmation" => EventKind::ToolConfirmation {
                call_id: parse_field(self.tool_use_id)?,
                result: match parse_field(self.result) {
                    Some("allow") => ConfirmationResult::Allow,
                    _ => ConfirmationResult::Deny,
                },
            },
            "session.status_idle" => EventKind::SessionIdle(self.parse_stop_reason()),
            "session.thread_status_running" | "session.thread_status_rescheduled" => {
                EventKind::ThreadRunning { thread_id: self.parse_thread_id()? }
            }
            "session.thread_status_idle" => {
                EventKind::ThreadIdle { thread_id: self.parse_thread_id()?, reason: self.parse_stop_reason() }
            }
            "session.thread_status_terminated" => EventKind::ThreadTerminated { thread_id: self.parse_thread_id()? },
            other if other.starts_with("session.status_") => EventKind::SessionRunning,
            _ => return None,
        })
    }

    fn parse_tool_call(&self, event_id: &str, kind: ToolKind) -> Option<EventKind> {
        Some(EventKind::ToolCall(Arc::new(ToolCall {
            id: event_id.to_owned(),
            name: parse_field(self.name)?,
            input: self.input.unwrap_or(RawValue::NULL).to_owned(),
            kind,
            permission: self.evaluated_permission.map(|value| parse_field(Some(value)).unwrap_or(Permission::Ask)),
            thread_id: self.parse_thread_id(),
        })))
    }

    fn parse_thread_id(&self) -> Option<String> {
        parse_field::<String>(self.session_thread_id).filter(|id| !id.is_empty())
    }

    fn parse_stop_reason(&self) -> StopReason {
        parse_field(self.stop_reason).unwrap_or(StopReason::TurnEnded)
    }
}

/// Works only with `serde_json::from_str` and `from_slice`, because it borrows from the input.
impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw_event = RawEvent::deserialize(deserializer)?;
        let id: String = parse_field(raw_event.id).unwrap_or_default();
        Ok(Self {
            kind: raw_event.parse_kind(&id).unwrap_or(EventKind::Other),
            processed_at: parse_field::<&str>(raw_event.processed_at).and_then(|time| time.parse().ok()),
            id,
        })
    }
}
