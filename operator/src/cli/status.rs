//! `status`: an overview of environments and sessions.

use std::{cmp::Reverse, io};

use anyhow::Result;
use kube::ResourceExt;
use serde::Serialize;

use super::{
    connection::{Connection, ListScope},
    output::{OutputFormat, format_age, print_json, print_line, print_table},
};
use crate::crd::{EnvironmentStatus, SandboxSession, SelfHostedEnvironment, SessionStatus};

#[derive(clap::Args)]
pub struct Options {
    /// Show all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Also list sleeping and ended sessions. JSON output always includes them
    #[arg(long)]
    all: bool,
    /// The output format
    #[arg(short, long, value_enum, default_value = "text")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct Overview {
    environments: Vec<EnvironmentSummary>,
    sessions: Vec<SessionSummary>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EnvironmentSummary {
    namespace: String,
    name: String,
    environment_id: String,
    ready: bool,
    message: String,
    max_sessions: u32,
    #[serde(flatten)]
    status: EnvironmentStatus,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SessionSummary {
    namespace: String,
    name: String,
    session_id: String,
    environment_id: String,
    #[serde(flatten)]
    status: SessionStatus,
}

pub async fn run(connection: &Connection, options: Options) -> Result<()> {
    let scope = ListScope::from_flag(options.all_namespaces);
    let (environments, sessions) = tokio::try_join!(connection.list_objects(scope), connection.list_objects(scope))?;
    let environments: Vec<_> = environments.into_iter().map(summarize_environment).collect();
    let mut sessions: Vec<_> = sessions.into_iter().filter_map(summarize_session).collect();
    // Sessions with a run come first. Within each group, the most recent change of phase comes first.
    sessions.sort_by_key(|session| (session.status.run.is_none(), Reverse(session.status.since.0)));

    if options.output == OutputFormat::Json {
        return Ok(print_json(&Overview { environments, sessions })?);
    }
    if environments.is_empty() && sessions.is_empty() {
        let location = match scope {
            ListScope::AllNamespaces => "this cluster".into(),
            ListScope::CurrentNamespace => format!("namespace {}", connection.namespace),
        };
        return Ok(print_line(format!("There are no environments or sessions in {location}."))?);
    }

    print_environments(&environments)?;
    let (listed, omitted): (Vec<_>, Vec<_>) = sessions
        .into_iter()
        .partition(|session| options.all || session.status.run.is_some() || session.status.reason.is_some());
    if !listed.is_empty() {
        print_line("")?;
        print_sessions(listed, &environments)?;
    }
    if !omitted.is_empty() {
        print_line("")?;
        print_line(format!("Sleeping or ended sessions: {}. --all lists them.", omitted.len()))?;
    }
    Ok(())
}

fn summarize_environment(environment: SelfHostedEnvironment) -> EnvironmentSummary {
    let condition = environment.get_current_ready_condition();
    EnvironmentSummary {
        namespace: environment.namespace().unwrap_or_default(),
        name: environment.name_any(),
        ready: condition.is_some_and(|condition| condition.status == "True"),
        message: condition.map_or("no operator has reconciled this spec yet", |condition| &condition.message).into(),
        environment_id: environment.spec.environment_id,
        max_sessions: environment.spec.max_sessions,
        status: environment.status.unwrap_or_default(),
    }
}

fn summarize_session(session: SandboxSession) -> Option<SessionSummary> {
    Some(SessionSummary {
        namespace: session.namespace()?,
        name: session.name_any(),
        session_id: session.spec.session_id,
        environment_id: session.spec.environment_id,
        status: session.status?,
    })
}

fn print_environments(environments: &[EnvironmentSummary]) -> io::Result<()> {
    let header = ["NAMESPACE", "ENVIRONMENT", "READY", "QUEUED", "ACTIVE", "SLEEPING", "WARM", "RETAINED", "STATUS"];
    let rows = environments.iter().map(|environment| {
        let status = &environment.status;
        [
            environment.namespace.clone(),
            environment.name.clone(),
            if environment.ready { "yes" } else { "no" }.into(),
            status.queue.depth.to_string(),
            format!("{}/{}", status.sessions.active, environment.max_sessions),
            status.sessions.sleeping.to_string(),
            status.warm_pods.to_string(),
            status.retained_storage.clone(),
            environment.message.clone(),
        ]
    });
    print_table(header, rows)
}

fn print_sessions(sessions: Vec<SessionSummary>, environments: &[EnvironmentSummary]) -> io::Result<()> {
    let rows = sessions.into_iter().map(|SessionSummary { namespace, session_id, environment_id, status, .. }| {
        let environment_name = environments
            .iter()
            .find(|environment| environment.namespace == namespace && environment.environment_id == environment_id)
            .map_or_else(|| format!("{environment_id} (deleted)"), |environment| environment.name.clone());
        [
            namespace,
            session_id,
            environment_name,
            format!("{:?}", status.phase),
            format_age(status.since.0),
            status.runs.to_string(),
            status.pod.unwrap_or_default(),
            [status.reason.map(String::from), status.message].into_iter().flatten().collect::<Vec<_>>().join(": "),
        ]
    });
    print_table(["NAMESPACE", "SESSION", "ENVIRONMENT", "PHASE", "FOR", "RUNS", "POD", "REASON"], rows)
}
