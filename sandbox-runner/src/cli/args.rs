//! The flags and environment variables, as clap parses them. Field comments are the text of `--help`.
//!
//! Defaults come from the library's option types, so the two cannot differ.

use std::ffi::OsString;
use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use agents_api::{CUSTOM_HEADERS_VARIABLE, DEFAULT_BASE_URL, PollOptions, WORKSPACE_ID_VARIABLE};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand};
use runner_protocol::{DurationError, RunnerConfig, SyncDeletions, parse_duration};
use secrecy::SecretString;

use super::logging::LogFormat;
use crate::poller::PollerOptions;
use crate::session::SessionOptions;
use crate::toolset::ToolOptions;

/// The value of `--on-work` that serves sessions in the poller's own process.
pub const IN_PROCESS: &str = "in-process";

const MAX_BLOCK_MS: u64 = PollOptions::MAX_BLOCK.as_millis() as u64;
/// The arguments that supply an assignment file, which replaces the ID flags.
const ASSIGNMENT_ARGS: [&str; 2] = ["assignment_file", "config"];

/// Parses a command line. A `beta:worker` before the command is skipped, so that the program can be installed as `ant`.
pub fn parse_command(arguments: impl IntoIterator<Item = OsString>) -> Result<Command, clap::Error> {
    let mut arguments = Vec::from_iter(arguments);
    let mut leading_arguments = arguments.iter().take_while(|&argument| argument != "run" && argument != "poll");
    if let Some(index) = leading_arguments.position(|argument| argument == "beta:worker") {
        arguments.remove(index);
    }
    Cli::try_parse_from(arguments).map(|cli| cli.command)
}

/// A worker for self-hosted Managed Agents environments.
#[derive(Parser)]
#[command(name = "sandbox-runner", version, args_override_self = true)]
struct Cli {
    #[command(flatten)]
    _global: GlobalArgs,
    #[command(subcommand)]
    command: Command,
}

// The global flags of `ant`, which may precede or follow the command. `CommonArgs` receives their values.
#[derive(Args)]
struct GlobalArgs {
    /// The base URL of the API.
    #[arg(long, global = true, env = "ANTHROPIC_BASE_URL", hide_env_values = true, value_name = "URL")]
    #[arg(default_value = DEFAULT_BASE_URL)]
    base_url: String,
    /// The value of the anthropic-workspace-id header, for a credential that spans workspaces.
    #[arg(long, global = true, env = WORKSPACE_ID_VARIABLE, value_name = "ID")]
    workspace_id: Option<String>,
    /// Log at the debug level, unless RUST_LOG sets a default level.
    #[arg(long, global = true)]
    debug: bool,
    // The remaining flags have no effect on the worker commands of `ant` either.
    #[arg(long, global = true, hide = true, aliases = ["format-error", "transform", "transform-error", "profile"])]
    format: Option<String>,
    #[arg(long, short, global = true, hide = true)]
    raw_output: bool,
}

// With `defer`, a process builds the arguments of only its own command, which shortens the start of the tool server.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Serve one work item that is already claimed, then exit.
    Run(Box<RunArgs>),
    /// Claim work items from an environment's queue and serve them.
    Poll(Box<PollArgs>),
    /// Execute tool calls for a runner.
    #[command(hide = true)]
    ServeTools {
        /// The socket on which the runner listens [default: the connected socket on stdin]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
    },
    /// Execute the hooks in SANDBOX_RUNNER_HOOKS for a runner.
    #[command(hide = true)]
    ServeHooks {
        /// The socket on which the runner listens.
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
    },
    /// Exit with code 1 unless a runner has recently updated its --liveness-file.
    #[command(hide = true)]
    Alive { file: PathBuf },
    /// Verify this Pod's NetworkPolicy, and print the result as JSON.
    #[command(hide = true)]
    CheckNetwork {
        /// The operator's control port.
        address: SocketAddr,
        /// How long to repeat a failed check.
        #[arg(long, value_parser = parse_duration)]
        timeout: Duration,
    },
}

#[derive(Args)]
pub struct RunArgs {
    /// The environment whose queue held the work item.
    #[arg(long, env = "ANTHROPIC_ENVIRONMENT_ID", value_name = "ID")]
    #[arg(required_unless_present_any = ASSIGNMENT_ARGS, value_parser = NonEmptyStringValueParser::new())]
    pub environment_id: Option<String>,
    /// The session to serve.
    #[arg(long, env = "ANTHROPIC_SESSION_ID", value_name = "ID")]
    #[arg(required_unless_present_any = ASSIGNMENT_ARGS, value_parser = NonEmptyStringValueParser::new())]
    pub session_id: Option<String>,
    /// The work item whose lease this runner holds.
    #[arg(long, env = "ANTHROPIC_WORK_ID", value_name = "ID")]
    #[arg(required_unless_present_any = ASSIGNMENT_ARGS, value_parser = NonEmptyStringValueParser::new())]
    pub work_id: Option<String>,
    /// A file that contains the work secret. It takes precedence over ANTHROPIC_WORK_SECRET.
    // Not a `PathBuf`, because clap rejects an empty path and an empty variable must count as unset.
    #[arg(long, env = "ANTHROPIC_WORK_SECRET_FILE", value_name = "FILE")]
    pub work_secret_file: Option<OsString>,
    // Read during parsing, before `hide_credentials` overwrites the variable.
    #[arg(skip = std::env::var("ANTHROPIC_WORK_SECRET").ok().map(SecretString::from))]
    pub work_secret: Option<SecretString>,
    #[command(flatten)]
    pub common: CommonArgs,
    #[command(flatten)]
    pub supervisor: SupervisorArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Under a supervisor")]
pub struct SupervisorArgs {
    /// Take over the lease at the start, and do not stop the work item if the run ends in mid-turn.
    #[arg(long)]
    pub supervised: bool,
    /// The operator's configuration, which overrides the corresponding flags. Prefer the variable.
    // Parsed later, because clap's error would quote the value, and an MCP server's URL can contain a token.
    #[arg(long, env = RunnerConfig::VARIABLE, hide_env_values = true, value_name = "JSON", requires = "supervised")]
    pub config: Option<String>,
    /// Wait for this file, and read the IDs and the work secret from it.
    #[arg(long, value_name = "FILE")]
    pub assignment_file: Option<PathBuf>,
    /// Write the run's outcome to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    pub report_file: Option<PathBuf>,
    /// Listen on this socket for a tool server, instead of starting one.
    #[arg(long, value_name = "PATH")]
    pub sandbox_socket: Option<PathBuf>,
    /// Listen on this socket for a hook server, which runs the setup and afterRun hooks.
    #[arg(long, value_name = "PATH", requires = "supervised")]
    pub hooks_socket: Option<PathBuf>,
    /// Copy this program to this path, for the tool server's container.
    #[arg(long, value_name = "PATH")]
    pub publish_binary: Option<PathBuf>,
    /// Download read-only memory stores to this directory, and make their mount paths symlinks.
    #[arg(long, value_name = "DIR")]
    pub read_only_store_dir: Option<PathBuf>,
    /// Run no tool or hook until the operator's control port at this address has helped to verify the NetworkPolicy.
    #[arg(long, value_name = "IP:PORT")]
    pub network_canary: Option<SocketAddr>,
    /// Update this file's modification time every 2 s.
    #[arg(long, value_name = "FILE")]
    pub liveness_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct PollArgs {
    /// The environment whose queue is polled.
    #[arg(long, env = "ANTHROPIC_ENVIRONMENT_ID", value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub environment_id: String,
    /// The name with which this poller identifies itself [default: the hostname and a random suffix]
    #[arg(long, env = "ANTHROPIC_WORKER_ID", value_name = "ID")]
    pub worker_id: Option<String>,
    /// Run this program for each session, with the work item on its stdin.
    #[arg(long, value_name = "PROGRAM", default_value = IN_PROCESS)]
    pub on_work: OsString,
    /// Do not stop a work item when its --on-work program exits.
    #[arg(long)]
    pub no_auto_stop: bool,
    /// Exit once the queue is empty and the sessions have ended.
    #[arg(long)]
    pub drain: bool,
    /// How long the API holds each poll open. With 0, polls are one second apart.
    #[arg(long, value_name = "MS", default_value_t = PollerOptions::default().block.as_millis() as u64)]
    #[arg(value_parser = clap::value_parser!(u64).range(..=MAX_BLOCK_MS))]
    pub block_ms: u64,
    /// Also claim work items that were polled this long ago and never acked [API default: 5000]
    #[arg(long, value_name = "MS")]
    pub reclaim_older_than_ms: Option<u64>,
    /// The maximum number of concurrent sessions. Above 1, each works in a subdirectory named after its ID.
    #[arg(long, value_name = "N", default_value_t = PollerOptions::default().max_sessions)]
    pub max_sessions: NonZeroUsize,
    #[command(flatten)]
    pub common: CommonArgs,
}

#[derive(Args)]
pub struct CommonArgs {
    /// The environment key. Prefer the variable: other users can read a flag until the program has started.
    #[arg(long, env = "ANTHROPIC_ENVIRONMENT_KEY", hide_env_values = true, value_name = "KEY")]
    pub environment_key: Option<SecretString>,
    #[arg(from_global)]
    pub base_url: String,
    #[arg(from_global)]
    pub workspace_id: Option<String>,
    #[arg(from_global)]
    pub debug: bool,
    // Read during parsing, before `hide_credentials` overwrites the variable.
    #[arg(skip = std::env::var_os(CUSTOM_HEADERS_VARIABLE).unwrap_or_default().to_string_lossy().into_owned())]
    pub custom_headers: SecretString,
    /// The working directory of the tools.
    #[arg(long, value_name = "DIR", default_value = ToolOptions::DEFAULT_WORKDIR)]
    pub workdir: PathBuf,
    /// The directory for state that must outlive a killed run [default: ~/.local/state/sandbox-runner]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// How long to stay after a turn has ended, or before the first turn starts. 0 means no limit.
    #[arg(long, value_name = "DURATION", default_value_t = DurationArg(SessionOptions::DEFAULT_MAX_IDLE))]
    pub max_idle: DurationArg,
    /// How long to wait for a tool confirmation or another party's tool result. 0 means no limit.
    #[arg(long, value_name = "DURATION", default_value_t = DurationArg(SessionOptions::DEFAULT_MAX_WAIT))]
    pub max_wait: DurationArg,
    /// The maximum number of concurrent tool calls in a session, over all its threads.
    #[arg(long, value_name = "N", default_value_t = SessionOptions::DEFAULT_MAX_CONCURRENT_CALLS)]
    pub max_concurrent_calls: NonZeroUsize,
    /// Reopen an event stream that has delivered nothing for this long. It doubles if the stream missed no event.
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    #[arg(default_value_t = DurationArg(SessionOptions::DEFAULT_STREAM_TIMEOUT))]
    pub stream_timeout: DurationArg,
    /// Check whether a session was archived after it has been inactive for this long. The interval then doubles.
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    #[arg(default_value_t = DurationArg(SessionOptions::DEFAULT_CHECK_INTERVAL))]
    pub session_check_interval: DurationArg,
    /// The interval between syncs of the memory stores.
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    #[arg(default_value_t = DurationArg(ToolOptions::DEFAULT_MEMORY_SYNC_INTERVAL))]
    pub memory_sync_interval: DurationArg,
    /// Whether deleting a file also deletes its memory from the store.
    #[arg(long, value_name = "MODE", value_enum, default_value_t)]
    pub memory_sync_deletions: SyncDeletions,
    /// An additional directory that the file tools may read and write. Repeatable.
    #[arg(long = "allowed-root", value_name = "DIR")]
    pub allowed_roots: Vec<PathBuf>,
    /// A directory that the file tools may read but not write. Repeatable.
    #[arg(long = "read-only-root", value_name = "DIR")]
    pub read_only_roots: Vec<PathBuf>,
    /// The longest timeout that a bash call can request.
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    #[arg(default_value_t = DurationArg(ToolOptions::DEFAULT_MAX_BASH_TIMEOUT))]
    pub max_bash_timeout: DurationArg,
    /// A YAML or JSON file of custom tools. It takes precedence over the text in SANDBOX_RUNNER_TOOLS.
    #[arg(long, value_name = "FILE")]
    pub tools_file: Option<PathBuf>,
    /// The format of the log, which is written to stderr.
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Add each call's input to its audit line.
    #[arg(long)]
    pub log_tool_inputs: bool,
    /// A flag of `ant`. It is declared so that its error can name the alternative.
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub unrestricted_paths: Option<bool>,
}

/// A duration flag, such as `500ms` or `1h30m`. clap needs `Display` to show its default.
#[derive(Clone, Copy)]
pub struct DurationArg(pub Duration);

impl FromStr for DurationArg {
    type Err = DurationError;

    fn from_str(text: &str) -> Result<Self, DurationError> {
        parse_duration(text).map(Self)
    }
}

impl fmt::Display for DurationArg {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() / 3600 {
            hours @ 1.. if self.0 == Duration::from_hours(hours) => write!(formatter, "{hours}h"),
            _ => write!(formatter, "{:?}", self.0),
        }
    }
}

fn parse_positive_duration(text: &str) -> anyhow::Result<DurationArg> {
    let duration = parse_duration(text)?;
    anyhow::ensure!(!duration.is_zero(), "the duration must be greater than 0");
    Ok(DurationArg(duration))
}
