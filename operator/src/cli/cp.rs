//! `cp`: copies files out of a workspace.
//!
//! The operator's own binary reads them in the `runner` container, so no program that the agent controls takes part.

use std::{
    io,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, Pod},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::api::AttachParams;
use runner_protocol::{escape_unprintable, paths::WORKSPACE_DIRECTORY};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    runtime::Handle,
};

use super::{
    archive::{CopyTotals, unpack_archive},
    connection::{Connection, ListScope},
    helper_pod::{PodPhase, build_helper_pod, run_with_helper_pod, wait_for_phase},
    output::print_line,
};
use crate::{
    builders::{Owner, PodNames, RUNNER_CONTAINER, Template},
    cache::{PodView, View},
    crd::{EnvironmentSpec, PodTemplate, SandboxSession, SelfHostedEnvironment, label},
    quantity::{Amount, parse_quantity},
};

/// The operator's binary in the runner's image.
const OPERATOR_BINARY: &str = "/sandbox-operator";
const HELPER_POD_LIFETIME: Duration = Duration::from_hours(2);
const BUFFER_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Options {
    /// The session's ID, and a file or directory in its workspace. Without a path, the whole workspace is copied
    #[arg(value_name = "SESSION[:PATH]")]
    source: String,
    /// A path that does not exist, or a directory to copy into. Nothing is overwritten
    destination: PathBuf,
    /// The maximum total size of the copied files
    #[arg(long, default_value = "20Gi", value_parser = parse_size)]
    max_size: u64,
    /// How long to wait for a helper Pod to start, if the session has no Pod
    #[arg(long, default_value = "5m", value_parser = runner_protocol::parse_duration)]
    timeout: Duration,
}

pub async fn run(connection: &Connection, options: Options) -> Result<()> {
    let (session_name_or_id, path) = options.source.split_once(':').unwrap_or((&options.source, ""));
    let path = to_workspace_relative_path(path)?;
    let mut target = options.destination;
    if target.is_dir() {
        target.push(path.file_name().unwrap_or("workspace".as_ref()));
    }
    ensure!(target.symlink_metadata().is_err(), "{} exists, and cp overwrites nothing", target.display());

    let session = connection.find_session(session_name_or_id).await?;
    let copy_from_pod =
        async |pod_name: &str| download_files(connection, pod_name, &path, &target, options.max_size).await;
    let result = match find_healthy_pod(connection, &session).await? {
        Some(pod_name) => copy_from_pod(&pod_name).await,
        None => {
            let pod = build_reader_pod(connection, &session).await?;
            run_with_helper_pod(connection, &pod, async |pod_name: &str| {
                if let Err(reason) = wait_for_phase(connection, pod_name, PodPhase::Running, options.timeout).await? {
                    bail!("the helper Pod did not start: {}", reason.message);
                }
                copy_from_pod(pod_name).await
            })
            .await
        }
    };
    let CopyTotals { file_count, byte_count } = match result {
        Err(error) if target.exists() => return Err(error.context(format!("{} is incomplete", target.display()))),
        result => result?,
    };
    Ok(print_line(format!("Copied to {} (files: {file_count}, bytes: {byte_count}).", target.display()))?)
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = parse_quantity(&Quantity(text.into())).ok().filter(|&size| size >= Amount::from_units(1));
    size.map(Amount::ceil_units).ok_or("expected a size such as 500Mi or 20Gi")
}

/// The result starts with `.`, so that the `pack` command cannot mistake it for a flag.
fn to_workspace_relative_path(path: &str) -> Result<PathBuf> {
    let relative = Path::new(path).strip_prefix(WORKSPACE_DIRECTORY).unwrap_or(path.as_ref());
    let is_inside =
        relative.components().all(|component| matches!(component, Component::Normal(_) | Component::CurDir));
    ensure!(is_inside, "{path} must be a path within {WORKSPACE_DIRECTORY}, without `..`");
    Ok(Path::new(".").join(relative).components().collect())
}

async fn find_healthy_pod(connection: &Connection, session: &SandboxSession) -> Result<Option<String>> {
    let Some(name) = session.status.as_ref().and_then(|status| status.pod.as_ref()) else { return Ok(None) };
    let pod = connection.api::<Pod>().get_opt(name).await?.map(PodView::from_object);
    Ok(pod.filter(PodView::is_healthy).map(|pod| pod.name))
}

/// Builds a helper Pod that mounts only the session's workspace, read-only, and waits.
async fn build_reader_pod(connection: &Connection, session: &SandboxSession) -> Result<Pod> {
    let pvc = match session.status.as_ref().and_then(|status| status.volume_claim.as_ref()) {
        Some(name) => connection.api::<PersistentVolumeClaim>().get_opt(name).await?,
        None => None,
    };
    let pvc_name = pvc.filter(|pvc| pvc.metadata.deletion_timestamp.is_none()).and_then(|pvc| pvc.metadata.name);
    let pvc_name = &pvc_name.with_context(|| {
        let session_id = &session.spec.session_id;
        format!(
            "{session_id} has no Pod and no PVC: its workspace was ephemeral, was never used, has expired or was purged"
        )
    })?;
    let spec = get_environment_spec(connection, &session.spec.environment_id).await?;
    let config = connection.find_release().await?.config;
    // The helper Pod needs only the settings that place it, so no other invalid setting may prevent the copy.
    let pod_template = config.environment_defaults.apply_to(&spec).pod_template;
    let spec = EnvironmentSpec {
        pod_template: pod_template.map(|template| PodTemplate { env: None, sidecars: None, ..template }),
        ..build_minimal_spec(&spec.environment_id)?
    };
    let names = PodNames { pod: "sandbox-cp-", secret: "none", pvc: Some(pvc_name) };
    let session_pod = Template::new(&spec, &config, None)?.build_pod(Owner::Session(session), names);

    let mut pod = build_helper_pod(session_pod, RUNNER_CONTAINER, HELPER_POD_LIFETIME, |container| {
        container.command = Some(vec![OPERATOR_BINARY.into(), "hold".into()]);
        container.env = None;
        container.volume_mounts.get_or_insert_default().retain(|mount| mount.mount_path == WORKSPACE_DIRECTORY);
    });
    pod.metadata.labels.get_or_insert_default().remove(label::ENVIRONMENT_ID);
    let volumes = pod.spec.iter_mut().flat_map(|spec| spec.volumes.iter_mut().flatten());
    for source in volumes.filter_map(|volume| volume.persistent_volume_claim.as_mut()) {
        source.read_only = Some(true);
    }
    Ok(pod)
}

/// A workspace can outlive its environment. The result is then a spec with only the required fields.
async fn get_environment_spec(connection: &Connection, environment_id: &str) -> Result<EnvironmentSpec> {
    let environments: Vec<SelfHostedEnvironment> = connection.list_objects(ListScope::CurrentNamespace).await?;
    match environments.into_iter().find(|environment| environment.spec.environment_id == environment_id) {
        Some(environment) => Ok(environment.spec),
        None => build_minimal_spec(environment_id),
    }
}

fn build_minimal_spec(environment_id: &str) -> Result<EnvironmentSpec> {
    Ok(serde_json::from_value(json!({"environmentId": environment_id, "environmentKeySecretRef": {"name": "none"}}))?)
}

/// Runs `pack` in the Pod, and unpacks its output to `target`.
async fn download_files(
    connection: &Connection,
    pod_name: &str,
    path: &Path,
    target: &Path,
    max_bytes: u64,
) -> Result<CopyTotals> {
    let command = [OPERATOR_BINARY, "pack", WORKSPACE_DIRECTORY, &path.to_string_lossy()];
    let params = AttachParams::default().container(RUNNER_CONTAINER).max_stdout_buf_size(BUFFER_BYTES);
    let mut process = connection
        .api::<Pod>()
        .exec(pod_name, command, &params)
        .await
        .with_context(|| format!("cannot exec into Pod {pod_name}"))?;
    let stdout = process.stdout().expect("AttachParams requests stdout by default");
    let stderr = process.stderr().expect("AttachParams requests stderr by default");
    let exit_status = process.take_status().expect("the status has not been taken");

    let reader = BlockingReader { reader: stdout, runtime: Handle::current() };
    let input = io::BufReader::with_capacity(BUFFER_BYTES, reader);
    let target = target.to_owned();
    let unpack = async { tokio::task::spawn_blocking(move || unpack_archive(input, &target, max_bytes)).await? };
    let forward_stderr = async {
        let mut lines = BufReader::new(stderr).lines();
        while let Some(line) = lines.next_line().await? {
            eprintln!("{}", escape_unprintable(&line));
        }
        Ok(())
    };
    let (totals, ()) = tokio::try_join!(unpack, forward_stderr)?;
    // An archive that is truncated between two entries looks complete, so only the exit status can tell.
    let has_succeeded = exit_status.await.is_some_and(|status| status.status.as_deref() == Some("Success"));
    ensure!(has_succeeded, "reading the workspace in Pod {pod_name} failed");
    Ok(totals)
}

/// Adapts an `AsyncRead` to `Read`, for use on a blocking thread.
struct BlockingReader<R> {
    reader: R,
    runtime: Handle,
}

impl<R: AsyncRead + Unpin> io::Read for BlockingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.runtime.block_on(self.reader.read(buffer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_must_be_within_the_workspace_and_never_looks_like_a_flag() {
        for (path, expected) in
            [("", "."), ("/workspace", "."), ("/workspace/a/", "./a"), ("./a", "./a"), ("-x", "./-x")]
        {
            assert_eq!(to_workspace_relative_path(path).unwrap().to_str(), Some(expected));
        }
        for path in ["/etc", "/workspaces", "..", "a/../../b", "/workspace/../run"] {
            assert!(to_workspace_relative_path(path).is_err(), "{path}");
        }
    }
}
