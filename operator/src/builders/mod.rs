//! Builders for the Pods, PVCs, Secrets and NetworkPolicies that the operator creates.
//!
//! They do no I/O, and read neither the clock nor the caches. Start at [`Template`].

mod dependencies;
mod metadata;
mod names;
mod network_policy;
mod pod;
mod secret;
mod template;

pub use dependencies::{Dependency, DependencyKind};
pub use metadata::{MetadataPatch, Owner, build_environment_labels, build_pvc_adoption_patch};
pub use names::{
    generate_run_name, generate_warm_name, get_network_policy_name, get_session_name, is_pvc_name_of_session,
};
pub use network_policy::build_network_policy;
pub use pod::{
    HOOKS_CONTAINER, RUNNER_CONTAINER, SANDBOX_CONTAINER, SEED_CONTAINER, WORK_SECRET_VOLUME,
    escape_variable_references,
};
pub use secret::{RunInstructions, WORK_SECRET_TYPE, WorkSecretParams, build_warm_secret, build_work_secret};
pub use template::{PodNames, Template, build_pod_adoption_patch};
