//! Executes the actions that send a request to the Managed Agents API.

use std::{mem, time::Duration};

use agents_api::{Client, StopMode, ToolOutput};
use futures::future::join_all;

use super::{
    error::{ActionError, require_value},
    session_queries::get_turn_state,
    task::{SessionTask, StepInput},
};
use crate::controllers::session::state_machine::{ActionResult, ApiCall, Credential};

/// Short enough that a slow request leaves time for the next heartbeat.
const API_TIMEOUT: Duration = Duration::from_secs(10);

impl SessionTask {
    pub(super) async fn call_api(
        &mut self,
        credential: Credential,
        call: &ApiCall,
        input: &StepInput,
    ) -> Result<ActionResult, ActionError> {
        let status = input.require_status()?;
        let session_id = &input.require_session()?.spec.session_id;
        let work_id = &require_value(status.run.as_ref(), "status.run")?.work_id;
        let client = self.select_client(credential, input)?;
        let result = match call {
            ApiCall::Heartbeat { expected_value } => Ok(self.send_heartbeat(&client, work_id, expected_value).await),
            ApiCall::Ack => client.ack_work(&self.key.id, work_id).await.map(|()| {
                self.report_ack(status);
                ActionResult::Succeeded
            }),
            ApiCall::Stop => match client.stop_work(&self.key.id, work_id, StopMode::Force).await {
                // A session's deletion removes its work item. If the item still exists, the next heartbeat shows it.
                Err(error) if error.status() == Some(404) => Ok(ActionResult::Succeeded),
                result => result.map(|()| ActionResult::Succeeded),
            },
            ApiCall::GetTurnState => {
                let environment = input.environment.as_ref();
                let custom_tools = environment.and_then(|environment| environment.resource.spec.custom_tools.clone());
                get_turn_state(&client, session_id, &custom_tools.unwrap_or_default().into()).await.map(
                    |(turn_state, open_calls)| {
                        self.open_calls = open_calls;
                        ActionResult::TurnState(turn_state)
                    },
                )
            }
            ApiCall::FailOpenCalls(message) => self.fail_open_calls(&client, session_id, message).await,
        };
        Ok(result.inspect_err(|error| self.context.record_api_error(&self.key, error))?)
    }

    fn select_client(&self, credential: Credential, input: &StepInput) -> Result<Client, ActionError> {
        let client = match credential {
            Credential::SessionToken => self.token_cache.get_client(),
            Credential::EnvironmentKey => {
                input.environment.as_ref().and_then(|environment| environment.client.as_ref())
            }
        };
        Ok(client.ok_or(ActionError::MissingCredential(credential))?.clone().with_timeout(API_TIMEOUT))
    }

    async fn send_heartbeat(&self, client: &Client, work_id: &str, expected_value: &str) -> ActionResult {
        let response = client.send_heartbeat(&self.key.id, work_id, expected_value).await;
        // These status codes are the expected responses of a heartbeat that only reads the lease.
        if let Err(error) = &response
            && !matches!(error.status(), Some(400 | 401 | 409 | 412))
        {
            self.context.record_api_error(&self.key, error);
            tracing::warn!(%error, work_id, "heartbeat failed");
        }
        ActionResult::Heartbeat(response)
    }

    async fn fail_open_calls(
        &mut self,
        client: &Client,
        session_id: &str,
        message: &str,
    ) -> agents_api::Result<ActionResult> {
        let (open_calls, output) = (mem::take(&mut self.open_calls), ToolOutput::error(message));
        let results = join_all(open_calls.iter().map(|call| client.send_tool_result(session_id, call, &output))).await;
        results.into_iter().collect::<agents_api::Result<()>>()?;
        Ok(ActionResult::Succeeded)
    }
}
