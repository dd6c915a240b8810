//! Gives the session controller the settings and the slots of each environment.

use std::time::Duration;

use jiff::Timestamp;

use super::{registry::Registry, snapshot::Environment, usage::SessionUsage};
use crate::{
    cache::CacheKey,
    controllers::session::{EnvironmentSource, ResolvedEnvironment, SessionPolicy},
    crd::DEFAULT_PROFILE,
};

impl EnvironmentSource for Registry {
    fn resolve_environment(&self, key: &CacheKey, profile: &str) -> Option<ResolvedEnvironment> {
        let handle = self.get_owner(key)?;
        let Environment { resource, state, .. } = handle.get_current();
        // A run whose profile is removed from the spec continues with the default one.
        let profile = state.get_profile(profile).or(state.get_profile(DEFAULT_PROFILE));
        let template = profile.map(|profile| profile.template.clone());
        let (spec, workspace) = (&resource.spec, &resource.spec.workspace);
        // The field that could not be read may be `workspace`, whose defaults would then delete files too early.
        let is_spec_complete = resource.get_parse_error().is_none();
        let policy = SessionPolicy {
            has_persistent_workspace: workspace.is_persistent(),
            has_environment_key: state.credential.is_loaded(),
            template_hash: template.as_ref().map(|template| template.hash.clone()),
            max_sessions: spec.max_sessions,
            start_deadline: spec.start_deadline(),
            max_run_duration: spec.max_run_duration.map(|duration| duration.get()),
            retention: if is_spec_complete { workspace.retention() } else { Duration::MAX },
            idle_retention: workspace.idle_retention.filter(|_| is_spec_complete).map(|duration| duration.get()),
        };
        Some(ResolvedEnvironment { policy, template, client: handle.get_client().as_deref().cloned(), resource })
    }

    fn has_slot_for(&self, key: &CacheKey, session_name: &str) -> bool {
        self.get_owner(key).is_some_and(|handle| {
            let (environment, objects) = (handle.get_current(), self.context.caches.snapshot(key));
            SessionUsage::compute(&objects, &environment.state.reserved_slots, Timestamp::now())
                .has_slot_for(session_name, environment.resource.spec.max_sessions)
        })
    }
}
