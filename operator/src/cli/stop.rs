//! `stop`: asks the operator to end a session's run, and waits until the run has ended.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::{
    ResourceExt,
    api::{ObjectMeta, Patch, PatchParams},
};

use super::{connection::Connection, output::print_line, wait::wait_for_object};
use crate::{
    builders::MetadataPatch,
    crd::{SandboxSession, SessionStatus, annotation},
};

#[derive(clap::Args)]
pub struct Options {
    /// The session's ID, or the name of its SandboxSession
    session: String,
    /// How long to wait for the run to end
    #[arg(long, default_value = "5m", value_parser = runner_protocol::parse_duration)]
    timeout: Duration,
}

pub async fn run(connection: &Connection, options: Options) -> Result<()> {
    let session = connection.find_session(&options.session).await?;
    let (api, name, session_id) = (connection.api::<SandboxSession>(), session.name_any(), &session.spec.session_id);
    let Some(run_number) = session.status.as_ref().filter(|status| status.run.is_some()).map(|status| status.runs)
    else {
        return Ok(print_line(format!("{session_id} has no run to stop."))?);
    };

    // The annotation holds the run's number, so a request that arrives late cannot end the next run.
    let annotations = [(annotation::STOP.into(), run_number.to_string())].into();
    let metadata = ObjectMeta { uid: session.uid(), annotations: Some(annotations), ..Default::default() };
    api.patch(&name, &PatchParams::default(), &Patch::Merge(MetadataPatch { metadata }))
        .await
        .with_context(|| format!("cannot add the stop annotation to SandboxSession {name}"))?;

    let has_run_ended = |status: &SessionStatus| status.run.is_none() || status.runs > run_number;
    let is_done = |session: &SandboxSession| session.status.as_ref().is_some_and(has_run_ended);
    let status = wait_for_object(&api, &name, options.timeout, is_done)
        .await?
        .and_then(|session| session.status)
        .with_context(|| format!("SandboxSession {name} was deleted"))?;
    ensure!(
        has_run_ended(&status),
        "run {run_number} of {session_id} has not ended after {:?}; the stop request remains, and the operator acts on \
         it when it can",
        options.timeout
    );

    let workspace_note = match status.volume_claim {
        Some(pvc_name) => format!("Its workspace is kept in PVC {pvc_name}."),
        None => "It has no persistent workspace.".into(),
    };
    print_line(format!("Run {run_number} of {session_id} has ended. {workspace_note}"))?;
    if status.runs > run_number {
        print_line("A new message has started another run. Archive the session to end it permanently.")?;
    }
    Ok(())
}
