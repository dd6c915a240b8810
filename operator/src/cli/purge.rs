//! `purge`: deletes one session's workspace, or those that are old or orphaned.
//!
//! It deletes the PVCs itself, so it needs no running operator. The `SandboxSession` stays, because the operator tells
//! the agent of the loss when it finds that the PVC in `status.volumeClaim` is gone.

use std::{
    collections::HashMap,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};

use super::{
    connection::{Connection, ListScope},
    output::{format_age, print_line, print_table, print_warning},
    wait::wait_for_object,
};
use crate::{
    builders::get_session_name,
    cache::{Decoded, get_creation_time},
    clock::add_saturating,
    crd::{SandboxSession, SelfHostedEnvironment, SessionStatus, annotation, label},
};

/// Longer than the default grace period of a session's Pod.
const REMOVAL_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("filter").required(true).multiple(true)))]
pub struct Options {
    /// The session's ID, or the name of its SandboxSession. Its workspace is deleted even if a Pod is using it
    #[arg(group = "filter", conflicts_with_all = ["older_than", "orphaned"])]
    session: Option<String>,
    /// Select only workspaces that have had no Pod for this long, such as 30d
    #[arg(long, group = "filter", value_parser = runner_protocol::parse_duration)]
    older_than: Option<Duration>,
    /// Select only workspaces whose environment or SandboxSession no longer exists
    #[arg(long, group = "filter")]
    orphaned: bool,
    /// Select only the workspaces of the environment with this name or ID
    #[arg(long)]
    environment: Option<String>,
    /// Search all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Delete old or orphaned workspaces without asking for confirmation
    #[arg(short, long, conflicts_with = "dry_run")]
    yes: bool,
    /// List the selected workspaces, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

/// A session's PVC, with the objects that it belongs to, as they were listed.
struct Workspace<'a> {
    pvc: &'a PersistentVolumeClaim,
    session_name: &'a str,
    session: Option<&'a SandboxSession>,
    environment_id: &'a str,
    /// `None` if the environment was deleted.
    environment: Option<&'a SelfHostedEnvironment>,
}

pub async fn run(connection: &Connection, options: Options) -> Result<()> {
    let (scope, all) = (ListScope::from_flag(options.all_namespaces), ListParams::default());
    // The operator creates a SandboxSession before its PVC. The PVCs are therefore listed first, so that a new PVC
    // cannot appear to have no SandboxSession. Workspaces outlive the CRDs, so a missing kind is not an error.
    let pvcs = connection.list_matching_objects(scope, &all.clone().labels(label::SESSION)).await?.unwrap_or_default();
    let sessions = connection.list_matching_objects(scope, &all).await?.unwrap_or_default();
    let environments = connection.list_matching_objects(scope, &all).await?.unwrap_or_default();
    let mut workspaces = find_workspaces(&environments, &sessions, &pvcs);
    workspaces.retain(|workspace| options.matches_workspace(workspace));
    if workspaces.is_empty() {
        if let Some(session) = &options.session {
            let is_known = |known: &SandboxSession| known.name_any() == *session || known.spec.session_id == *session;
            ensure!(
                sessions.iter().any(is_known),
                "no SandboxSession or PVC belongs to {session}; `kubectl sandbox status --all --all-namespaces` lists \
                 the sessions"
            );
        }
        return Ok(print_line("No workspace matches.")?);
    }

    let header = ["NAMESPACE", "SESSION", "ENVIRONMENT", "STATE", "FOR", "SIZE"];
    print_table(header, workspaces.iter().map(Workspace::to_row))?;
    if options.dry_run {
        return Ok(());
    }
    // As with `kubectl delete`, naming the object is the confirmation.
    ensure!(
        options.session.is_some() || options.yes || ask_for_confirmation(workspaces.len())?,
        "nothing was deleted; confirm in a terminal, or pass --yes"
    );
    let mut deleted_count = 0;
    for workspace in &workspaces {
        if options.session.is_none() && workspace.has_resumed(connection).await? {
            print_warning(format!("{} has resumed since it was listed, so it was skipped", workspace.session_name));
        } else if delete_pvc(connection, workspace.pvc).await? {
            deleted_count += 1;
        }
    }
    if options.session.is_some() {
        for workspace in &workspaces {
            wait_for_removal(connection, workspace.pvc).await?;
        }
    }
    Ok(print_line(format!("Deleted {deleted_count} of {}.", workspaces.len()))?)
}

/// Returns `false` if the PVC with this UID no longer exists. Kubernetes removes a PVC once no Pod uses it.
pub async fn delete_pvc(connection: &Connection, pvc: &PersistentVolumeClaim) -> Result<bool> {
    let params = DeleteParams::background().preconditions(Preconditions { uid: pvc.uid(), resource_version: None });
    let name = pvc.name_any();
    match build_pvc_api(connection, pvc).delete(&name, &params).await {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => {
            print_warning(format!("PVC {name} was deleted or replaced since it was listed, so it was skipped"));
            Ok(false)
        }
        Err(error) => Err(error).with_context(|| format!("cannot delete PVC {name}")),
    }
}

/// Until the operator has ended the Pod that uses `pvc`, the agent can still read the files.
async fn wait_for_removal(connection: &Connection, pvc: &PersistentVolumeClaim) -> Result<()> {
    let (api, name) = (build_pvc_api(connection, pvc), pvc.name_any());
    let is_replaced = |current: &PersistentVolumeClaim| current.uid() != pvc.uid();
    ensure!(
        wait_for_object(&api, &name, REMOVAL_TIMEOUT, is_replaced).await?.as_ref().is_none_or(is_replaced),
        "PVC {name} is marked for deletion, and a Pod or a finalizer still holds it after {REMOVAL_TIMEOUT:?}; \
         Kubernetes removes it when it is released"
    );
    Ok(())
}

fn build_pvc_api(connection: &Connection, pvc: &PersistentVolumeClaim) -> Api<PersistentVolumeClaim> {
    Api::namespaced(connection.kube.clone(), &pvc.namespace().unwrap_or_default())
}

impl Options {
    fn matches_workspace(&self, workspace: &Workspace) -> bool {
        let is_its_environment = |name_or_id: &str| {
            name_or_id == workspace.environment_id
                || workspace.environment.is_some_and(|environment| environment.name_any() == name_or_id)
        };
        let is_selected = match &self.session {
            Some(name_or_id) => [name_or_id.clone(), get_session_name(workspace.environment_id, name_or_id)]
                .iter()
                .any(|name| name == workspace.session_name),
            None => {
                !workspace.may_have_run()
                    && (workspace.is_orphaned() || !self.orphaned)
                    && self
                        .older_than
                        .is_none_or(|age| add_saturating(workspace.get_phase_start(), age) <= Timestamp::now())
            }
        };
        is_selected && self.environment.as_deref().is_none_or(is_its_environment)
    }
}

/// Returns one workspace for each of `pvcs` that is not being deleted.
fn find_workspaces<'a>(
    environments: &'a [SelfHostedEnvironment],
    sessions: &'a [SandboxSession],
    pvcs: &'a [PersistentVolumeClaim],
) -> Vec<Workspace<'a>> {
    let sessions_by_key: HashMap<_, _> =
        sessions.iter().map(|session| ((session.namespace(), session.name_any()), session)).collect();
    let build_workspace = |pvc: &'a PersistentVolumeClaim| {
        let session_name = pvc.labels().get(label::SESSION)?;
        let session = sessions_by_key.get(&(pvc.namespace(), session_name.clone())).copied();
        let environment_id = (session.map(|session| &session.spec.environment_id))
            .or_else(|| pvc.annotations().get(annotation::ENVIRONMENT_ID))
            .or_else(|| pvc.labels().get(label::ENVIRONMENT_ID))
            .map_or("", String::as_str);
        let environment = environments.iter().find(|environment| {
            environment.metadata.namespace == pvc.metadata.namespace
                && environment.spec.environment_id == environment_id
        });
        Some(Workspace { pvc, session_name, session, environment_id, environment })
    };
    pvcs.iter().filter(|pvc| pvc.metadata.deletion_timestamp.is_none()).filter_map(build_workspace).collect()
}

fn get_requested_size(pvc: &PersistentVolumeClaim) -> Option<&str> {
    Some(&pvc.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")?.0)
}

/// Returns `false` without asking if stdin is not a terminal.
fn ask_for_confirmation(workspace_count: usize) -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(false);
    }
    write!(io::stderr(), "Permanently delete these {workspace_count} workspaces and all their files? [y/N] ")?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

impl Workspace<'_> {
    fn get_status(&self) -> Option<&SessionStatus> {
        self.session?.status.as_ref()
    }

    /// A `SandboxSession` without a status has just been restored, and the operator has yet to find its run.
    fn may_have_run(&self) -> bool {
        self.session.is_some() && self.get_status().is_none_or(|status| status.run.is_some())
    }

    fn is_orphaned(&self) -> bool {
        self.session.is_none() || self.environment.is_none()
    }

    fn get_phase_start(&self) -> Timestamp {
        self.get_status().map_or_else(|| get_creation_time(self.pvc), |status| status.since.0)
    }

    fn to_row(&self) -> [String; 6] {
        let subject = match self.session {
            Some(session) => session.spec.session_id.clone(),
            None => format!("PVC {}", self.pvc.name_any()),
        };
        let state = match self.get_status() {
            Some(status) if self.environment.is_none() => format!("{:?}, no environment", status.phase),
            Some(status) => format!("{:?}", status.phase),
            None if self.session.is_some() => "No status".into(),
            None => "No SandboxSession".into(),
        };
        let (namespace, size) =
            (self.pvc.namespace().unwrap_or_default(), get_requested_size(self.pvc).unwrap_or_default());
        [namespace, subject, self.environment_id.into(), state, format_age(self.get_phase_start()), size.into()]
    }

    /// Whether the session has started a run since it was listed.
    async fn has_resumed(&self, connection: &Connection) -> Result<bool> {
        let namespace = self.pvc.namespace().unwrap_or_default();
        let api = Api::<Decoded<SandboxSession>>::namespaced(connection.kube.clone(), &namespace);
        let name = self.session_name;
        let session = api.get_opt(name).await.with_context(|| format!("cannot get SandboxSession {name}"))?;
        let listed_run_count = self.get_status().map_or(0, |status| status.runs);
        let status = session.and_then(|session| session.0.ok()?.status);
        Ok(status.is_some_and(|status| status.run.is_some() || status.runs > listed_run_count))
    }
}
