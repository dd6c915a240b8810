//! The messages between the runner and the hook server.
//!
//! A connection carries one [`HookRequest`]. If the runner closes the connection early, the server kills the hook.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Which of the user's hooks to run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum HookKind {
    Setup,
    AfterRun,
}

/// The name of the hook's field in the user's configuration.
impl fmt::Display for HookKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Setup => "setup",
            Self::AfterRun => "afterRun",
        })
    }
}

/// The message from the runner to the hook server.
#[derive(Debug, Deserialize, Serialize)]
pub struct HookRequest {
    pub hook: HookKind,
    pub session_id: String,
    /// The text to write to the hook's standard input.
    pub input: String,
}

/// A message from the hook server to the runner.
#[derive(Debug, Deserialize, Serialize)]
pub enum HookReply {
    /// Sent before the hook starts, with the hook's timeout.
    Starting(Duration),
    /// A hook that is not declared counts as successful.
    #[serde(rename = "Ended")]
    Finished(Result<(), HookFailure>),
}

/// Why a hook did not succeed.
#[derive(Debug, Deserialize, Serialize)]
pub struct HookFailure {
    /// Contains none of the hook's output, so the agent may read it.
    #[serde(rename = "cause")]
    pub message: String,
    /// The end of the hook's output. It may contain the hook's credentials, so the agent must not read it.
    #[serde(rename = "output")]
    pub output_tail: String,
}

impl HookFailure {
    /// Creates a failure with the message "the `hook` hook `description`" and no output.
    pub fn new(hook: HookKind, description: impl fmt::Display) -> Self {
        Self { message: format!("the {hook} hook {description}"), output_tail: String::new() }
    }
}
