//! Whether an environment, and each of its profiles, can serve sessions. The status, the poller and the dispatch of
//! work items all use these values, so none of them can disagree with the others.

use super::{
    ownership,
    snapshot::Snapshot,
    state::{Admission, EnvironmentState, KeyState},
};
use crate::crd::{DEFAULT_PROFILE, StatusReason};

#[derive(Clone, Debug, PartialEq)]
pub enum Readiness {
    /// No check has failed, and at least one has not finished for the current generation.
    Checking,
    Ready,
    NotReady(StatusReason),
}

/// An environment is ready while at least one of its profiles can serve sessions.
pub fn evaluate_readiness(snapshot: &Snapshot) -> Readiness {
    let state = &snapshot.environment.state;
    if let KeyState::Invalid(reason) | KeyState::Failing(reason) = &state.credential {
        return Readiness::NotReady(reason.clone());
    }
    if let Some(duplicate) = ownership::find_duplicate(snapshot) {
        return Readiness::NotReady(duplicate);
    }
    let Some(validation) = (state.validation.as_ref().map(|validation| &validation.result))
        .filter(|validation| validation.inputs.generation == snapshot.environment.generation())
    else {
        return Readiness::Checking;
    };
    let is_every_profile_blocked = validation.profiles.keys().all(|name| find_profile_problem(state, name).is_some());
    let profile_problem = find_profile_problem(state, DEFAULT_PROFILE).filter(|_| is_every_profile_blocked);
    match validation.problem.as_ref().or(profile_problem) {
        Some(problem) => Readiness::NotReady(problem.clone()),
        None if state.credential == KeyState::Accepted => Readiness::Ready,
        None => Readiness::Checking,
    }
}

/// Returns why no work item of this profile is claimed, if that is so.
pub fn find_profile_problem<'a>(state: &'a EnvironmentState, profile_name: &str) -> Option<&'a StatusReason> {
    let profile = state.get_profile(profile_name)?;
    match &profile.admission {
        Admission::Failed(reason) => Some(reason),
        Admission::Admitted | Admission::OverQuota(_) => {
            state.warm_pool.templates.get(&profile.template.hash)?.find_blocking_failure()
        }
    }
}
