//! Checks the parsed flags, and merges them with the operator's [`RunnerConfig`] into the options that the commands
//! use. An empty environment variable counts as unset, except `SANDBOX_RUNNER_CONFIG`.

use std::fs::{self, File};
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agents_api::{DEFAULT_BASE_URL, ExtraHeaders, parse_sessions_token};
use anyhow::{Context, bail, ensure};
use runner_protocol::{CustomTools, RunnerConfig};
use secrecy::{ExposeSecret, SecretString};

use super::args::{CommonArgs, IN_PROCESS, PollArgs, RunArgs, SupervisorArgs};
use super::on_work::AutoStop;
use super::process::get_current_executable;
use crate::memory::MountLifetime;
use crate::poller::PollerOptions;
use crate::session::SessionOptions;
use crate::toolset::ToolOptions;
use crate::worker::{RunMode, WorkItem, WorkerOptions};

/// The variable that holds custom tool declarations as text.
const TOOLS_VARIABLE: &str = "SANDBOX_RUNNER_TOOLS";
const MAX_SECRET_FILE_BYTES: u64 = 64 << 10;
/// The permission bits that let other users read or write a file.
const OTHER_READ_WRITE_BITS: u32 = 0o006;

/// The checked options of `sandbox-runner run`.
#[derive(Debug)]
pub struct RunOptions {
    pub base_url: String,
    pub extra_headers: ExtraHeaders,
    /// The worker's own credential.
    pub credential: SecretString,
    pub item_source: ItemSource,
    pub worker: WorkerOptions,
}

/// Where `run` gets its work item.
#[derive(Debug)]
pub enum ItemSource {
    Flags(WorkItem),
    AssignmentFile(PathBuf),
}

/// The files and sockets that `run` shares with a supervisor. They are separate from [`RunOptions`] because an invalid
/// option must still be written to the report file. An invalid [`RunnerConfig`] is the exception, because it names
/// that file.
#[derive(Debug)]
pub struct SupervisorOptions {
    pub mode: RunMode,
    pub report_file: Option<PathBuf>,
    pub sandbox_socket: Option<PathBuf>,
    pub hooks_socket: Option<PathBuf>,
    pub start_deadline: Option<Duration>,
    pub publish_binary: Option<PathBuf>,
    pub liveness_file: Option<PathBuf>,
    pub network_canary: Option<SocketAddr>,
}

/// The checked options of `sandbox-runner poll`.
pub struct PollCommandOptions {
    pub base_url: String,
    pub extra_headers: ExtraHeaders,
    pub environment_key: SecretString,
    pub environment_id: String,
    pub poller: PollerOptions,
    pub handler: WorkHandler,
}

/// What serves the work items that `poll` claims.
pub enum WorkHandler {
    InProcess(Box<WorkerOptions>),
    Program { path: PathBuf, auto_stop: AutoStop },
}

pub fn parse_runner_config(args: &SupervisorArgs) -> anyhow::Result<Option<RunnerConfig>> {
    args.config.as_deref().map(RunnerConfig::parse).transpose().context(RunnerConfig::VARIABLE)
}

impl RunOptions {
    pub fn new(args: &RunArgs, config: Option<&RunnerConfig>) -> anyhow::Result<Self> {
        let mut worker = build_worker_options(&args.common)?;
        worker.tools.read_only_store_dir.clone_from(&args.supervisor.read_only_store_dir);
        if args.supervisor.supervised {
            worker.tools.download_lifetime = MountLifetime::Session;
        }
        let mut assignment_file = args.supervisor.assignment_file.clone();
        if let Some(config) = config {
            apply_runner_config(&mut worker, config);
            assignment_file = Some(config.paths.assignment_file.clone());
        }

        let secret = read_work_secret(args)?;
        let item_source = match assignment_file {
            Some(path) => ItemSource::AssignmentFile(path),
            None => ItemSource::Flags(WorkItem {
                environment_id: args.environment_id.clone().expect("clap requires it without an assignment file"),
                work_id: args.work_id.clone().expect("clap requires it without an assignment file"),
                session_id: args.session_id.clone(),
                secret,
            }),
        };
        let credential = select_credential(&args.common, &item_source)?;
        let extra_headers = parse_extra_headers(&args.common)?;
        Ok(Self { base_url: get_base_url(&args.common), extra_headers, credential, item_source, worker })
    }
}

impl SupervisorOptions {
    pub fn new(args: &SupervisorArgs, config: Option<&RunnerConfig>) -> Self {
        let mode = if args.supervised { RunMode::Supervised } else { RunMode::Standalone };
        match config {
            Some(RunnerConfig { paths, start_deadline, network_canary, .. }) => Self {
                mode,
                report_file: Some(paths.report_file.clone()),
                sandbox_socket: Some(paths.sandbox_socket.clone()),
                hooks_socket: paths.hooks_socket.clone().or_else(|| args.hooks_socket.clone()),
                start_deadline: start_deadline.map(|deadline| deadline.get()),
                publish_binary: Some(paths.publish_binary.clone()),
                liveness_file: Some(paths.liveness_file.clone()),
                network_canary: network_canary.or(args.network_canary),
            },
            None => Self {
                mode,
                report_file: args.report_file.clone(),
                sandbox_socket: args.sandbox_socket.clone(),
                hooks_socket: args.hooks_socket.clone(),
                start_deadline: None,
                publish_binary: args.publish_binary.clone(),
                liveness_file: args.liveness_file.clone(),
                network_canary: args.network_canary,
            },
        }
    }
}

impl PollCommandOptions {
    pub fn new(args: &PollArgs) -> anyhow::Result<Self> {
        let worker = build_worker_options(&args.common)?;
        let environment_key = get_environment_key(&args.common)
            .context("no environment key: pass --environment-key or set ANTHROPIC_ENVIRONMENT_KEY")?;
        let handler = if args.on_work.is_empty() || args.on_work == IN_PROCESS {
            WorkHandler::InProcess(Box::new(worker))
        } else {
            let auto_stop = if args.no_auto_stop { AutoStop::Disabled } else { AutoStop::Enabled };
            WorkHandler::Program { path: PathBuf::from(&args.on_work), auto_stop }
        };
        Ok(Self {
            base_url: get_base_url(&args.common),
            extra_headers: parse_extra_headers(&args.common)?,
            environment_key,
            environment_id: args.environment_id.clone(),
            poller: PollerOptions {
                block: Duration::from_millis(args.block_ms),
                reclaim_older_than: args.reclaim_older_than_ms.map(Duration::from_millis),
                worker_id: args.worker_id.clone().filter(|id| !id.is_empty()),
                drain: args.drain,
                max_sessions: args.max_sessions,
            },
            handler,
        })
    }
}

fn build_worker_options(args: &CommonArgs) -> anyhow::Result<WorkerOptions> {
    if args.unrestricted_paths == Some(true) {
        bail!("--unrestricted-paths is not supported; list directories with --allowed-root");
    }
    Ok(WorkerOptions {
        session: SessionOptions {
            max_idle: to_optional_timeout(args.max_idle.0),
            max_wait: to_optional_timeout(args.max_wait.0),
            max_concurrent_calls: args.max_concurrent_calls.get(),
            stream_timeout: args.stream_timeout.0,
            check_interval: args.session_check_interval.0,
            log_tool_inputs: args.log_tool_inputs,
            ..SessionOptions::default()
        },
        tools: ToolOptions {
            workdir: args.workdir.clone(),
            state_dir: args.state_dir.clone(),
            tool_server: get_current_executable(),
            allowed_roots: args.allowed_roots.clone(),
            read_only_roots: args.read_only_roots.clone(),
            max_bash_timeout: args.max_bash_timeout.0,
            custom_tools: read_custom_tools(args)?,
            memory_sync_interval: args.memory_sync_interval.0,
            memory_sync_deletions: args.memory_sync_deletions,
            ..ToolOptions::default()
        },
    })
}

/// Overrides each option for which `config` has a value. Its roots are added to those of the flags, and a path that it
/// omits has the Pod's default value.
fn apply_runner_config(WorkerOptions { session, tools }: &mut WorkerOptions, config: &RunnerConfig) {
    if let Some(max_idle) = config.max_idle {
        session.max_idle = to_optional_timeout(max_idle.get());
    }
    if let Some(max_wait) = config.max_wait {
        session.max_wait = to_optional_timeout(max_wait.get());
    }
    session.log_tool_inputs |= config.tools.log_inputs;

    tools.workdir.clone_from(&config.paths.workdir);
    tools.state_dir = Some(config.paths.state_dir.clone());
    tools.read_only_store_dir = Some(config.paths.read_only_store_dir.clone());
    tools.allowed_roots.extend(config.tools.allowed_roots.iter().map(PathBuf::from));
    tools.read_only_roots.extend(config.tools.read_only_roots.iter().map(PathBuf::from));
    if let Some(max_bash_timeout) = config.tools.max_bash_timeout {
        tools.max_bash_timeout = max_bash_timeout.get();
    }
    tools.limits = config.limits;
    if config.custom_tools != CustomTools::default() {
        tools.custom_tools = config.custom_tools.clone();
    }
    if let Some(sync_interval) = config.memory.sync_interval {
        tools.memory_sync_interval = sync_interval.get();
    }
    if let Some(sync_deletions) = config.memory.sync_deletions {
        tools.memory_sync_deletions = sync_deletions;
    }
}

/// In flags and in the configuration, zero means no limit.
fn to_optional_timeout(timeout: Duration) -> Option<Duration> {
    (!timeout.is_zero()).then_some(timeout)
}

fn get_base_url(args: &CommonArgs) -> String {
    if args.base_url.is_empty() { DEFAULT_BASE_URL.to_owned() } else { args.base_url.clone() }
}

fn parse_extra_headers(args: &CommonArgs) -> agents_api::Result<ExtraHeaders> {
    ExtraHeaders::parse(args.custom_headers.expose_secret(), args.workspace_id.as_deref().unwrap_or_default())
}

fn get_environment_key(args: &CommonArgs) -> Option<SecretString> {
    args.environment_key.clone().filter(|key| !key.expose_secret().trim().is_empty())
}

fn select_credential(args: &CommonArgs, item_source: &ItemSource) -> anyhow::Result<SecretString> {
    match (get_environment_key(args), item_source) {
        (Some(key), _) => Ok(key),
        // The client needs a credential before the assignment arrives. Requests carry the assignment's token instead.
        (None, ItemSource::AssignmentFile(_)) => Ok("unassigned".into()),
        (None, ItemSource::Flags(WorkItem { secret: Some(secret), .. })) => parse_sessions_token(secret)
            .context("the work secret contains no sessions token, and no environment key is set"),
        (None, ItemSource::Flags(_)) => bail!(
            "no credential: pass --environment-key or --work-secret-file, \
             or set ANTHROPIC_ENVIRONMENT_KEY or ANTHROPIC_WORK_SECRET"
        ),
    }
}

fn read_custom_tools(args: &CommonArgs) -> anyhow::Result<CustomTools> {
    if let Some(path) = &args.tools_file {
        let read_file = || anyhow::Ok(CustomTools::parse(&fs::read_to_string(path)?)?);
        return read_file().with_context(|| format!("--tools-file {path:?}"));
    }
    match std::env::var_os(TOOLS_VARIABLE) {
        Some(text) => CustomTools::parse(&text.to_string_lossy()).context(TOOLS_VARIABLE),
        None => Ok(CustomTools::default()),
    }
}

fn read_work_secret(args: &RunArgs) -> anyhow::Result<Option<SecretString>> {
    let Some(path) = args.work_secret_file.as_ref().filter(|path| !path.is_empty()) else {
        return Ok(args.work_secret.clone().filter(|secret| !secret.expose_secret().is_empty()));
    };
    // If the secret was passed in place of a path, the "file not found" error would write it to the log.
    ensure!(
        parse_sessions_token(&path.to_string_lossy().as_ref().into()).is_none(),
        "--work-secret-file takes the name of a file; pass the secret itself in ANTHROPIC_WORK_SECRET"
    );
    read_secret_file(path.as_ref()).map(Some).with_context(|| format!("--work-secret-file {path:?}"))
}

fn read_secret_file(path: &Path) -> anyhow::Result<SecretString> {
    let file = File::open(path)?;
    let mode = file.metadata()?.mode();
    ensure!(mode & OTHER_READ_WRITE_BITS == 0, "other users can read or write the file; run chmod o-rw on it");
    let mut content = String::new();
    let byte_count = file.take(MAX_SECRET_FILE_BYTES + 1).read_to_string(&mut content)?;
    ensure!(byte_count as u64 <= MAX_SECRET_FILE_BYTES, "the file is larger than {MAX_SECRET_FILE_BYTES} bytes");
    ensure!(!content.trim_start_matches('\u{feff}').trim().is_empty(), "the file is empty");
    Ok(content.into())
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use clap::error::ErrorKind;
    use runner_protocol::SyncDeletions;
    use serde_json::json;

    use super::super::args::{Command, parse_command};
    use super::*;

    fn parse_run_args(flags: &[&str]) -> Result<Box<RunArgs>, clap::Error> {
        match parse_command(["sandbox-runner", "run"].iter().chain(flags).map(OsString::from))? {
            Command::Run(args) => Ok(args),
            _ => panic!("`run` was parsed as another command"),
        }
    }

    fn build_options(flags: &[&str]) -> (RunOptions, SupervisorOptions) {
        let args = parse_run_args(flags).unwrap();
        let config = parse_runner_config(&args.supervisor).unwrap();
        (RunOptions::new(&args, config.as_ref()).unwrap(), SupervisorOptions::new(&args.supervisor, config.as_ref()))
    }

    #[test]
    fn the_flags_have_the_defaults_of_the_library() {
        let (options, _) = build_options(&["--assignment-file=assignment.json"]);
        let mut expected = WorkerOptions::default();
        expected.tools.tool_server = get_current_executable();
        assert_eq!(format!("{:?}", options.worker), format!("{expected:?}"));
    }

    #[test]
    fn the_config_is_equivalent_to_its_flags() {
        let config = json!({
            "paths": {
                "workdir": "/w", "stateDir": "/s", "readOnlyStoreDir": "/r", "assignmentFile": "/assignment",
                "reportFile": "/report", "livenessFile": "/alive", "publishBinary": "/binary",
                "sandboxSocket": "/tools.sock", "hooksSocket": "/hooks.sock",
            },
            "maxIdle": "0s", "maxWait": "2h", "networkCanary": "127.0.0.1:9",
            "memory": {"syncInterval": "7s", "syncDeletions": "log_only"},
            "tools": {"allowedRoots": ["/a"], "readOnlyRoots": ["/b"], "logInputs": true, "maxBashTimeout": "20m"},
        });
        let flags = "--supervised --workdir=/w --state-dir=/s --read-only-store-dir=/r --assignment-file=/assignment \
            --report-file=/report --liveness-file=/alive --publish-binary=/binary --sandbox-socket=/tools.sock \
            --hooks-socket=/hooks.sock --max-idle=0 --max-wait=2h --network-canary=127.0.0.1:9 \
            --memory-sync-interval=7s --memory-sync-deletions=log_only --allowed-root=/a --read-only-root=/b \
            --log-tool-inputs --max-bash-timeout=20m";
        let from_config = build_options(&["--supervised", "--config", &config.to_string()]);
        let from_flags = build_options(&Vec::from_iter(flags.split_whitespace()));
        assert_eq!(format!("{from_config:?}"), format!("{from_flags:?}"));
        assert_eq!(from_config.0.worker.session.max_idle, None);
        assert_eq!(from_config.0.worker.tools.memory_sync_deletions, SyncDeletions::LogOnly);
    }

    #[test]
    fn the_config_overrides_only_the_flags_for_which_it_has_a_value() {
        let config = json!({"maxIdle": "1s", "customTools": {"tools": [{"name": "lint", "command": ["true"]}]}});
        let (options, _) =
            build_options(&["--supervised", "--max-idle=5s", "--max-wait=6s", "--config", &config.to_string()]);
        assert_eq!(options.worker.session.max_idle, Some(Duration::from_secs(1)));
        assert_eq!(options.worker.session.max_wait, Some(Duration::from_secs(6)));
        assert_eq!(Vec::from_iter(options.worker.tools.custom_tools.declared_names()), ["lint"]);
    }

    #[test]
    fn the_start_deadline_of_the_config_reaches_the_supervisor_options() {
        let (_, options) = build_options(&["--supervised", r#"--config={"startDeadline": "20m"}"#]);
        assert_eq!(options.start_deadline, Some(Duration::from_mins(20)));
    }

    #[test]
    fn the_config_requires_supervised() {
        let error_kind = parse_run_args(&["--config={}"]).err().map(|error| error.kind());
        assert_eq!(error_kind, Some(ErrorKind::MissingRequiredArgument));
    }

    #[test]
    fn an_invalid_config_is_reported_with_its_variable_and_field() {
        let args = parse_run_args(&["--supervised", r#"--config={"maxIdel": "1s"}"#]).unwrap();
        let error = parse_runner_config(&args.supervisor).unwrap_err();
        assert_eq!(format!("{error:#}"), "SANDBOX_RUNNER_CONFIG: unknown field `maxIdel`");
    }
}
