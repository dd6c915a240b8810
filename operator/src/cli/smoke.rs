//! `smoke`: runs one real session end to end. The API key is never sent to the cluster.

use std::{path::PathBuf, time::Duration};

use agents_api::{CUSTOM_HEADERS_VARIABLE, Client, DEFAULT_BASE_URL, ExtraHeaders, WORKSPACE_ID_VARIABLE, retry_until};
use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};
use secrecy::SecretString;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    connection::Connection,
    output::{format_error, print_line, print_warning},
    purge::delete_pvc,
    wait::{run_until_signal, wait_for_object},
};
use crate::{
    builders::get_session_name,
    crd::{SandboxSession, label},
};

/// The name of the temporary agent, and the title of the session.
const TITLE: &str = "sandbox-operator smoke test";
/// Only a shell that ran the command can produce its output, and the host name identifies the Pod that ran it.
const PROMPT: &str = r#"Run echo "smoke-$((6*7)) in $HOSTNAME""#;
const EXPECTED_OUTPUT_PREFIX: &str = "smoke-42 in ";
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the cleanup waits for the operator to end the run of the deleted session.
const RUN_END_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    /// The environment's name or ID [default: the only environment in the namespace]
    environment: Option<String>,
    /// A file that holds your API key [default: the value of ANTHROPIC_API_KEY]
    #[arg(long)]
    api_key_file: Option<PathBuf>,
    /// The API's base URL from this machine. It is required if the environment sets baseUrl
    #[arg(long, env = "ANTHROPIC_BASE_URL")]
    base_url: Option<String>,
    /// The Anthropic workspace of the environment. It is required with an API key that spans workspaces
    #[arg(long, env = WORKSPACE_ID_VARIABLE)]
    workspace_id: Option<String>,
    /// An entry of the session's metadata, for a hook or a profile. It can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_metadata_entry)]
    metadata: Vec<(String, String)>,
    /// The model of the temporary agent
    #[arg(long, default_value = "claude-opus-5-5", conflicts_with = "agent")]
    model: String,
    /// Use the existing agent with this ID, and create no temporary agent
    #[arg(long)]
    agent: Option<String>,
    /// How long to wait for the turn to end
    #[arg(long, default_value = "5m", value_parser = runner_protocol::parse_duration)]
    timeout: Duration,
}

struct SmokeTest<'a> {
    connection: &'a Connection,
    client: Client,
    environment_id: String,
    /// Set once the agent exists, so that the cleanup archives it.
    created_agent_id: Option<String>,
    /// Set once the session exists, so that the cleanup deletes it.
    created_session_id: Option<String>,
}

pub async fn run(connection: &Connection, options: Options) -> Result<()> {
    let api_key = read_api_key(&options)?;
    let environment = connection.find_environment(options.environment.as_deref()).await?;
    let name = environment.name_any();
    let client = Client::new(select_base_url(options.base_url.as_deref(), environment.spec.base_url())?, &api_key)?;
    let custom_headers = std::env::var(CUSTOM_HEADERS_VARIABLE).unwrap_or_default();
    let workspace_id = options.workspace_id.as_deref().unwrap_or_default();
    let client = client.with_extra_headers(ExtraHeaders::parse(&custom_headers, workspace_id)?);
    match environment.get_current_ready_condition() {
        Some(condition) if condition.status == "True" => print_line(format!("ok   environment {name} is ready"))?,
        condition => bail!(
            "environment {name} is not ready ({}); run `kubectl sandbox doctor` for details",
            condition.map_or("no operator has reconciled it", |condition| &condition.message)
        ),
    }

    let environment_id = environment.spec.environment_id;
    let mut test = SmokeTest { connection, client, environment_id, created_agent_id: None, created_session_id: None };
    let test_result = run_until_signal(test.run_turn(&options)).await;
    let cleanup_result = test.clean_up().await;
    if let (Err(_), Err(cleanup_error)) = (&test_result, &cleanup_result) {
        print_warning(format_error(cleanup_error));
    }
    test_result.and(cleanup_result)?;
    Ok(print_line("The smoke test passed.")?)
}

fn parse_metadata_entry(entry: &str) -> Result<(String, String)> {
    let (key, value) = entry.split_once('=').filter(|(key, _)| !key.is_empty()).context("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

fn read_api_key(options: &Options) -> Result<SecretString> {
    let key = match &options.api_key_file {
        Some(path) => std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?,
        None => std::env::var("ANTHROPIC_API_KEY").ok().context("set ANTHROPIC_API_KEY, or pass --api-key-file")?,
    };
    Ok(key.into())
}

/// A custom `spec.baseUrl` is never used: whoever can edit the resource must not control where an administrator's API
/// key is sent.
fn select_base_url<'a>(flag_url: Option<&'a str>, environment_url: &str) -> Result<&'a str> {
    flag_url.or((environment_url == DEFAULT_BASE_URL).then_some(DEFAULT_BASE_URL)).with_context(|| {
        format!("this environment uses {environment_url}; pass --base-url to confirm where your API key may be sent")
    })
}

impl SmokeTest<'_> {
    async fn run_turn(&mut self, options: &Options) -> Result<()> {
        let session_id = self.create_session(options).await?;
        let started_at = Instant::now();
        self.client.send_message(&session_id, PROMPT).await.context("cannot send a message")?;
        print_line(format!("ok   session {session_id} was sent a message"))?;

        let session_name = get_session_name(&self.environment_id, &session_id);
        let mut pod_names = Vec::new();
        let mut progress = "this cluster has not claimed the session".to_owned();
        let output = poll_until(options.timeout, async || {
            let list_events = || self.client.list_first_events(&session_id);
            let events = retry_until(Instant::now() + RETRY_TIMEOUT, list_events).await?;
            let session = self.connection.api::<SandboxSession>().get_opt(&session_name).await?;
            if let Some(status) = session.and_then(|session| session.status) {
                progress = format!("the session is {:?} {}", status.phase, status.message.unwrap_or_default());
                pod_names.extend(status.pod);
            }
            find_tool_output(&events).transpose()
        })
        .await?
        .with_context(|| format!("the turn did not end within {:?}: {}", options.timeout, progress.trim_end()))?;

        let host_name = output
            .split_once(EXPECTED_OUTPUT_PREFIX)
            .map(|(_, host_name)| host_name.trim())
            .with_context(|| format!("the command's output does not contain {EXPECTED_OUTPUT_PREFIX:?}: {output}"))?;
        ensure!(
            pod_names.iter().any(|pod_name| pod_name == host_name),
            "the command ran on {host_name}, not in this cluster's Pod: another worker polls this environment"
        );
        print_line(format!("ok   bash ran in Pod {host_name}"))?;
        Ok(print_line(format!("ok   the turn ended after {:.1}s", started_at.elapsed().as_secs_f64()))?)
    }

    /// Creates a session, and an agent unless `--agent` names one. Returns the session's ID.
    async fn create_session(&mut self, options: &Options) -> Result<String> {
        let agent_id = match &options.agent {
            Some(agent_id) => agent_id,
            None => {
                let agent_id =
                    self.client.create_agent(TITLE, &options.model).await.context("cannot create an agent")?;
                &*self.created_agent_id.insert(agent_id)
            }
        };
        let session_id = self
            .client
            .create_session(agent_id, &self.environment_id, TITLE, &options.metadata.iter().cloned().collect())
            .await
            .context("cannot create a session")?;
        Ok(self.created_session_id.insert(session_id).clone())
    }

    /// Tries every step, and returns the first error.
    async fn clean_up(&self) -> Result<()> {
        let mut result = Ok(());
        if let Some(session_id) = &self.created_session_id {
            result =
                self.delete_session(session_id).await.with_context(|| format!("cannot delete session {session_id}"));
        }
        if let Some(agent_id) = &self.created_agent_id {
            let archived = retry_until(Instant::now() + RETRY_TIMEOUT, || self.client.archive_agent(agent_id)).await;
            result = result.and(archived.with_context(|| format!("cannot archive agent {agent_id}")));
        }
        result?;
        if self.created_session_id.is_some() {
            print_line("ok   the session and its workspace are deleted")?;
        }
        Ok(())
    }

    /// Deletes the session in the API, and then its PVC and its `SandboxSession`.
    async fn delete_session(&self, session_id: &str) -> Result<()> {
        poll_until(RETRY_TIMEOUT, async || match self.client.delete_session(session_id).await {
            Ok(()) => Ok(Some(())),
            Err(error) if error.is_session_not_found(session_id) => Ok(Some(())),
            Err(error) if error.is_unauthorized() => Err(error.into()),
            Err(_) => {
                // The API does not delete a session during a turn. If the interrupt fails, the next poll repeats it.
                self.client.interrupt_session(session_id).await.ok();
                Ok(None)
            }
        })
        .await?
        .with_context(|| format!("the API rejected every delete request for {RETRY_TIMEOUT:?}"))?;

        // If the SandboxSession were deleted during the run, the operator would report the run as failed.
        let (api, name) = (self.connection.api(), get_session_name(&self.environment_id, session_id));
        let has_no_run = |session: &SandboxSession| session.status.as_ref().is_none_or(|status| status.run.is_none());
        let Some(session) = wait_for_object(&api, &name, RUN_END_TIMEOUT, has_no_run).await? else { return Ok(()) };
        // The PVC goes first, because the operator would rebuild the SandboxSession from it.
        let selector = ListParams::default().labels(&format!("{}={name}", label::SESSION));
        for pvc in self.connection.api::<PersistentVolumeClaim>().list(&selector).await? {
            delete_pvc(self.connection, &pvc).await?;
        }
        let preconditions = Preconditions { uid: session.uid(), resource_version: None };
        api.delete(&name, &DeleteParams::background().preconditions(preconditions)).await?;
        Ok(())
    }
}

/// Calls `check` until it returns a value or fails. Returns `None` after `timeout`.
async fn poll_until<T>(timeout: Duration, mut check: impl AsyncFnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let deadline = Instant::now() + timeout;
    loop {
        let value = check().await?;
        if value.is_some() || Instant::now() >= deadline {
            return Ok(value);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns the output of the turn's first tool call, or `None` while the turn has not ended.
fn find_tool_output(events: &[Value]) -> Option<Result<String>> {
    let turn = &events[events.iter().position(|event| event["type"] == "user.message")?..];
    let filter_by_type = |event_type: &'static str| turn.iter().filter(move |event| event["type"] == event_type);
    let end_event = filter_by_type("session.status_idle")
        .find(|event| event["stop_reason"]["type"] != "requires_action")
        .or(filter_by_type("session.status_terminated").next())?;
    let Some(tool_result) = filter_by_type("user.tool_result").next() else {
        let cause =
            filter_by_type("session.error").next_back().map_or(&end_event["stop_reason"], |event| &event["error"]);
        return Some(Err(anyhow!("the turn ended with no tool call: {cause}")));
    };
    let text = tool_result["content"][0]["text"].as_str().unwrap_or_default();
    Some(if tool_result["is_error"] == true { Err(anyhow!("the call failed: {text}")) } else { Ok(text.into()) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_api_key_is_sent_only_to_the_default_url_or_to_the_flag_url() {
        assert_eq!(select_base_url(None, DEFAULT_BASE_URL).unwrap(), DEFAULT_BASE_URL);
        assert_eq!(select_base_url(Some("https://flag.test"), "https://spec.test").unwrap(), "https://flag.test");
        assert!(select_base_url(None, "https://spec.test").is_err());
    }

    #[test]
    fn a_turn_passes_only_with_a_successful_tool_result() {
        let idle = |reason| json!({"type": "session.status_idle", "stop_reason": {"type": reason}});
        let result = |is_error| json!({"type": "user.tool_result", "is_error": is_error, "content": [{"text": "out"}]});
        let find_output = |turn_events: &[Value]| {
            let events = [&[idle("end_turn"), json!({"type": "user.message"})], turn_events].concat();
            find_tool_output(&events).map(|output| output.map_err(|error| error.to_string()))
        };
        assert_eq!(find_output(&[idle("requires_action"), result(false)]), None);
        assert_eq!(find_output(&[result(false), idle("end_turn")]), Some(Ok("out".into())));
        assert_eq!(find_output(&[result(true), idle("end_turn")]), Some(Err("the call failed: out".into())));
        assert!(find_output(&[idle("refusal")]).unwrap().unwrap_err().contains("refusal"));
    }
}
