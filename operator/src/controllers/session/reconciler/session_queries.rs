//! Reads a session's state from the Managed Agents API.

use std::sync::Arc;

use agents_api::{Client, Result, SessionStatus, ToolCall};
use runner_protocol::CustomTools;

use crate::controllers::session::state_machine::TurnState;

/// Returns `true` only if the API confirms that the session is terminated, archived or deleted.
pub async fn has_session_ended(client: &Client, session_id: &str) -> Result<bool> {
    Ok(get_session_status(client, session_id).await? == SessionStatus::Terminated)
}

/// Returns the state of the session's turn, and the open calls that a runner with `custom_tools` would serve.
pub async fn get_turn_state(
    client: &Client,
    session_id: &str,
    custom_tools: &CustomTools,
) -> Result<(TurnState, Vec<Arc<ToolCall>>)> {
    let status = get_session_status(client, session_id).await?;
    if status == SessionStatus::Terminated {
        return Ok((TurnState::SessionEnded, Vec::new()));
    }
    let state = client.get_session_state(session_id).await?;
    let is_declared = |call: &ToolCall| call.is_custom() && custom_tools.declared_names().any(|name| name == call.name);
    let open_calls: Vec<_> =
        state.open_calls().filter(|call| call.is_builtin() || is_declared(call)).cloned().collect();
    let turn_state = match state.turn_state() {
        _ if !open_calls.is_empty() => TurnState::AwaitingToolResults,
        agents_api::TurnState::RequiresAction => TurnState::AwaitingOthers,
        agents_api::TurnState::Ended | agents_api::TurnState::NotStarted if status == SessionStatus::Idle => {
            TurnState::Idle { since: state.idle_since() }
        }
        _ => TurnState::Generating,
    };
    Ok((turn_state, open_calls))
}

/// Maps a 404 that names the session to `Terminated`. Any other 404, such as a proxy's, is an error.
async fn get_session_status(client: &Client, session_id: &str) -> Result<SessionStatus> {
    match client.session(session_id).await {
        Err(error) if error.is_session_not_found(session_id) => Ok(SessionStatus::Terminated),
        session => Ok(session?.status),
    }
}
