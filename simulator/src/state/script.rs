//! The scripts that replace the model. One script is one turn.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::clock::Seconds;
use crate::error::{ApiError, Result, parse_json_body};

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Emits a tool call and waits for all of this thread's open calls.
    Call(CallSpec),
    /// Emits several tool calls and waits for all of this thread's open calls.
    Parallel(Vec<CallSpec>),
    /// Emits a tool call and continues without waiting, as a model with async tools does.
    Start(CallSpec),
    /// Suspends this thread for this duration, while the session stays `running`.
    Pause(Seconds),
    /// Emits an `agent.message`.
    Say(String),
    /// Runs subagents concurrently and waits for all of them.
    Threads(Vec<ThreadSpec>),
    /// Emits this event verbatim, with no other effect.
    Emit(Map<String, Value>),
    /// Ends this thread immediately, abandoning its open calls.
    End(EndReason),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallSpec {
    pub name: String,
    #[serde(default)]
    pub input: Map<String, Value>,
    #[serde(default)]
    pub custom: bool,
    /// The `evaluated_permission` to send, or `none` to send none. Defaults to the agent's policy.
    pub permission: Option<String>,
    /// Makes this a server-side tool, whose result the server emits after this delay.
    pub server_answers_after: Option<Seconds>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ThreadSpec {
    /// The subagent's name. The same name has the same thread id for the whole session.
    pub name: String,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    EndTurn,
    RetriesExhausted,
    BudgetReached,
    Refusal,
    Terminated,
}

impl EndReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::EndTurn => "end_turn",
            Self::RetriesExhausted => "retries_exhausted",
            Self::BudgetReached => "budget_reached",
            Self::Refusal => "refusal",
            Self::Terminated => "terminated",
        }
    }
}

/// Parses the text of a user message. `{"script": [...]}` is an explicit script, `Run <command>` is one `bash` call,
/// and any other text gets a fixed reply.
pub fn parse_script(text: &str) -> Result<Vec<Step>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Message {
        script: Vec<Step>,
    }
    if text.trim_start().starts_with('{') {
        return parse_json_body(text.as_bytes()).map(|message: Message| message.script);
    }
    let script = match text.strip_prefix("Run ") {
        Some(command) => {
            json!([{"call": {"name": "bash", "input": {"command": command}}}, {"say": "Done."}])
        }
        None => json!([{"say": "There is no script in this message."}]),
    };
    serde_json::from_value(script).map_err(ApiError::bad_request)
}
