//! The custom resources of `sandbox-operator.dev/v1alpha1`.
//!
//! These types are the only source of the CRDs. Their field comments are what `kubectl explain` prints and what
//! `docs/reference.md` lists, so each is one line, written for a user.
//!
//! An optional field is an `Option` with an accessor that applies its default. With a default in the schema, the API
//! server would store that value in each resource, and the field could not be inherited from `environmentDefaults`.

#![expect(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

mod defaults;
mod environment;
mod environment_status;
mod hooks;
mod merge;
mod network;
mod pod_template;
mod profile;
mod profile_selection;
mod rules;
mod session;
mod tools;
mod validation;
mod warm_pool;
mod workspace;

pub use defaults::EnvironmentDefaults;
pub use environment::{EnvironmentSpec, SecretKeyRef, SelfHostedEnvironment};
pub use environment_status::{EnvironmentStatus, ProfileStatus, QueueStatus, SessionCounts};
pub use hooks::{HookSpec, Hooks};
pub use network::{Egress, Enforcement, Network, Peer, Port, Protocol};
pub use pod_template::{DnsPolicy, PodTemplate};
pub use profile::{DEFAULT_PROFILE, Profile};
pub use profile_selection::UnknownProfileError;
pub use session::{Exit, Phase, Retiring, Run, SandboxSession, SessionSpec, SessionStatus, WorkspaceState};
pub use tools::{CustomToolsSpec, ToolsSpec};
pub use warm_pool::WarmPool;
pub use workspace::{Workspace, WorkspaceKind};
