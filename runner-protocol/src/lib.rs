//! What the operator gives a session Pod, and what the runner reports back.
//!
//! | Type | Direction | Transport |
//! |---|---|---|
//! | [`RunnerConfig`] | operator to runner | JSON in the variable [`RunnerConfig::VARIABLE`] |
//! | [`HooksConfig`] | operator to hook server | JSON in the variable [`HooksConfig::VARIABLE`] |
//! | [`Assignment`] | operator to runner | JSON in the file [`paths::ASSIGNMENT_FILE`] |
//! | [`Report`] | runner to operator | JSON in the file [`paths::REPORT_FILE`] |
//!
//! A Pod's configuration and its runner image come from the same operator version. Pods outlive an operator upgrade,
//! though, so an assignment or a report can cross versions: readers of both ignore unknown fields and values.
//!
//! [`Executable`], [`McpServer`] and [`MemoryConfig`] are also parts of the `SelfHostedEnvironment` CRD.
//! Their field comments are what `kubectl explain` prints.

#![deny(missing_docs)]

mod assignment;
mod canary;
mod config;
mod custom_tools;
mod duration;
mod escape;
mod hooks;
mod limits;
pub mod paths;
mod report;
mod validation;

pub use assignment::Assignment;
pub use canary::{CANARY_CONTROL_PORT, CANARY_PORT, CANARY_TIMEOUT, CanaryFailure, CanaryTargets, IpFamily};
pub use config::{
    MemoryConfig, RunnerConfig, RunnerPaths, SHELL_INIT_VARIABLE, SyncDeletions, ToolsConfig, USER_VARIABLES_VARIABLE,
};
pub use custom_tools::{CustomTools, Executable, McpServer, McpTransport};
pub use duration::{DurationError, GoDuration, MinDuration, parse_duration};
pub use escape::{escape_unprintable, is_unprintable};
pub use hooks::{Hook, HooksConfig};
pub use limits::{ResourceLimits, format_bytes};
pub use report::{Outcome, Problem, ProblemReason, Report};
pub use validation::{ConfigError, ValidationError, add_command_rules};
