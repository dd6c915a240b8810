//! The configuration that the operator gives the runner of a session Pod.

use std::{borrow::Cow, net::SocketAddr, path::PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::{
    custom_tools::CustomTools,
    duration::{GoDuration, MinDuration},
    limits::ResourceLimits,
    paths,
    validation::{ConfigError, ValidationError, parse_json_strictly},
};

/// The tool server's environment variable that names a file, which each new shell sources before its first command.
pub const SHELL_INIT_VARIABLE: &str = "SANDBOX_RUNNER_SHELL_INIT";
/// The tool server's environment variable that lists, separated by spaces, the variables that it must not override.
pub const USER_VARIABLES_VARIABLE: &str = "SANDBOX_RUNNER_USER_VARIABLES";

/// The settings of `sandbox-runner run --supervised`. A setting that is `None` keeps the runner's default.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RunnerConfig {
    /// The files, directories and sockets that the runner uses.
    pub paths: RunnerPaths,
    /// How long the runner stays after a turn has ended. Zero means no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_idle: Option<GoDuration>,
    /// How long the runner waits for a confirmation or for another party's tool result. Zero means no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_wait: Option<GoDuration>,
    /// How long the operator waits for the Pod's containers to start. The runner waits as long for the hook server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_deadline: Option<GoDuration>,
    /// The address of the network canary's control port. No tool or hook runs until the NetworkPolicy is verified.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_canary: Option<SocketAddr>,
    /// How memory stores are synced.
    pub memory: MemoryConfig,
    /// Options of the built-in tools.
    pub tools: ToolsConfig,
    /// The user's own tools.
    pub custom_tools: CustomTools,
    /// The limits of the sandbox container.
    pub limits: ResourceLimits,
}

impl RunnerConfig {
    /// The runner's environment variable that holds this configuration as JSON.
    pub const VARIABLE: &str = "SANDBOX_RUNNER_CONFIG";

    /// Parses and validates the value of [`Self::VARIABLE`].
    pub fn parse(json: &str) -> Result<Self, ConfigError> {
        let config: Self = parse_json_strictly(json)?;
        config.validate()?;
        Ok(config)
    }

    /// Checks that a runner can start with these settings. The fields that an error can name have the same paths in an
    /// environment's spec.
    pub fn validate(&self) -> Result<(), ValidationError> {
        if self.memory.sync_interval.is_some_and(|interval| interval.get().is_zero()) {
            return Err(ValidationError::new("memory.syncInterval", "syncInterval must be above 0"));
        }
        ToolsConfig::MIN_BASH_TIMEOUT
            .validate(self.tools.max_bash_timeout)
            .map_err(|error| error.nested_in("tools"))?;
        self.custom_tools.validate().map_err(|error| error.nested_in("customTools"))
    }
}

/// The files, directories and sockets that a supervised runner uses. The default is a Pod without hooks.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RunnerPaths {
    /// The working directory of the tools.
    pub workdir: PathBuf,
    /// The directory for state that must outlive a killed runner.
    pub state_dir: PathBuf,
    /// The directory that read-only memory stores are downloaded to.
    pub read_only_store_dir: PathBuf,
    /// The file that the runner waits for and reads its [`Assignment`](crate::Assignment) from.
    pub assignment_file: PathBuf,
    /// The file that the runner writes its [`Report`](crate::Report) to.
    pub report_file: PathBuf,
    /// The file whose modification time the runner updates for the liveness probe.
    pub liveness_file: PathBuf,
    /// The path that the runner copies its binary to, for the other containers.
    pub publish_binary: PathBuf,
    /// The socket on which the runner listens for the tool server.
    pub sandbox_socket: PathBuf,
    /// The socket on which the runner listens for the hook server. Without it, no hook runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hooks_socket: Option<PathBuf>,
}

impl Default for RunnerPaths {
    fn default() -> Self {
        Self {
            workdir: paths::WORKSPACE_DIRECTORY.into(),
            state_dir: paths::STATE_DIRECTORY.into(),
            read_only_store_dir: paths::READ_ONLY_STORE_DIRECTORY.into(),
            assignment_file: paths::ASSIGNMENT_FILE.into(),
            report_file: paths::REPORT_FILE.into(),
            liveness_file: paths::LIVENESS_FILE.into(),
            publish_binary: paths::PUBLISHED_BINARY.into(),
            sandbox_socket: paths::TOOLS_SOCKET.into(),
            hooks_socket: None,
        }
    }
}

/// How memory stores are synced.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryConfig {
    /// The interval between syncs while the session is active. Default: `15s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = MemoryConfig::MIN_SYNC_INTERVAL.to_transform())]
    pub sync_interval: Option<GoDuration>,

    /// Whether deleting a file also deletes its memory from the store. `log_only` logs the deletion and keeps the memory. Default: `enabled`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync_deletions: Option<SyncDeletions>,
}

impl MemoryConfig {
    /// The limit in an environment's spec. The runner itself accepts any interval above zero.
    pub const MIN_SYNC_INTERVAL: MinDuration = MinDuration { field: "syncInterval", seconds: 5 };
}

/// Whether deleting a file also deletes its memory from the store.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum), value(rename_all = "snake_case"))]
#[serde(rename_all = "snake_case")]
pub enum SyncDeletions {
    /// Delete the memory.
    #[default]
    Enabled,
    /// Keep the memory, and log that it would have been deleted.
    LogOnly,
    /// Keep the memory.
    Disabled,
}

/// Not derived: for documented variants the derived schema is a `oneOf`, which kube turns into an `enum` that lacks
/// `null` even for an optional field.
impl JsonSchema for SyncDeletions {
    fn schema_name() -> Cow<'static, str> {
        "SyncDeletions".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "enum": [Self::Enabled, Self::LogOnly, Self::Disabled]})
    }
}

/// Options of the built-in tools.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ToolsConfig {
    /// Directories that the file tools may read and write, in addition to the workspace. With `/` among them, the file
    /// tools reach whatever bash can reach.
    pub allowed_roots: Vec<String>,

    /// Directories that the file tools may read but not write.
    pub read_only_roots: Vec<String>,

    /// Adds each call's input to the runner's audit log. Inputs may contain sensitive data.
    pub log_inputs: bool,

    /// The longest timeout that a `bash` call can request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bash_timeout: Option<GoDuration>,
}

impl ToolsConfig {
    /// The lower limit of [`Self::max_bash_timeout`].
    pub const MIN_BASH_TIMEOUT: MinDuration = MinDuration { field: "maxBashTimeout", seconds: 1 };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serialized_config_parses_to_the_same_value() {
        let config = RunnerConfig {
            paths: RunnerPaths { hooks_socket: Some(paths::HOOKS_SOCKET.into()), ..RunnerPaths::default() },
            max_idle: Some(GoDuration::from_secs(0)),
            max_wait: None,
            start_deadline: Some(GoDuration::from_secs(900)),
            network_canary: Some("[::1]:8080".parse().unwrap()),
            memory: MemoryConfig { sync_interval: None, sync_deletions: Some(SyncDeletions::LogOnly) },
            tools: ToolsConfig { allowed_roots: vec!["/data".into()], ..ToolsConfig::default() },
            custom_tools: CustomTools::parse("tools: [{name: a, command: [x], timeout: 1.5s}]").unwrap(),
            limits: ResourceLimits { memory_bytes: Some(2 << 30), ..ResourceLimits::default() },
        };
        assert_eq!(RunnerConfig::parse(&serde_json::to_string(&config).unwrap()), Ok(config));
    }

    #[test]
    fn an_error_names_the_field() {
        for (json, expected) in [
            (r#"{"maxIdel": "1s"}"#, "unknown field `maxIdel`"),
            (r#"{"maxIdle": "60"}"#, "maxIdle: \"60\" is not a duration such as 30s, 500ms, 10m, 1h30m or 7d"),
            (r#"{"memory": {"syncInterval": "0s"}}"#, "memory.syncInterval: syncInterval must be above 0"),
            (r#"{"tools": {"maxBashTimeout": "0s"}}"#, "tools.maxBashTimeout: maxBashTimeout must be at least 1s"),
            (
                r#"{"customTools": {"tools": [{"name": "a", "command": ["x"], "timeout": "10m"}]}}"#,
                "customTools.tools[0].timeout: tool \"a\": timeout 600s must be above 0 and at most 5m",
            ),
        ] {
            let message = RunnerConfig::parse(json).unwrap_err().to_string();
            assert_eq!(message.split(" at line ").next(), Some(expected));
        }
    }
}
