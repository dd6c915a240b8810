//! What a session needs from its environment. The environment controller imports this controller, so the dependency in
//! the other direction goes through a trait.

use std::sync::Arc;

use crate::{
    builders::Template, cache::CacheKey, controllers::session::state_machine::SessionPolicy, crd::SelfHostedEnvironment,
};

pub trait EnvironmentSource: Send + Sync {
    /// Returns the current state of the environment for sessions of `profile`, or `None` if it is deleted.
    fn resolve_environment(&self, key: &CacheKey, profile: &str) -> Option<ResolvedEnvironment>;

    /// Whether a session in `WaitingForSlot` may proceed without exceeding `spec.maxSessions`.
    fn has_slot_for(&self, key: &CacheKey, session_name: &str) -> bool;
}

pub struct ResolvedEnvironment {
    pub policy: SessionPolicy,
    /// The profile's Pod template. `None` while no Pod may be created.
    pub template: Option<Arc<Template>>,
    /// A client with the environment key. `None` while the key is missing or invalid.
    pub client: Option<agents_api::Client>,
    pub resource: Arc<SelfHostedEnvironment>,
}
