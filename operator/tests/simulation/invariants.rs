//! The guarantees that `docs/failures.md` states, as checks of the world's state.

use std::mem;

use agents_api::WorkState;
use sandbox_operator::{cache::Role, crd::SessionStatus};

use crate::{
    api_session::{CallResult, SESSION_COUNT, SESSION_NAMES},
    fault_schedule::{FaultMode, Millis},
    node::Pod,
    runner::Assignment,
    world::World,
};

/// How long a work item may stay queued while nothing prevents its claim. The session's previous run may first have to
/// lose its node and wait out its Pod's grace period.
const CLAIM_TIMEOUT: Millis = 300_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InvariantViolation {
    /// Two runners can execute the tool calls of one session at the same time.
    TwoServingRunners,
    CallExecutedTwice,
    /// A turn, a work item or a run stays open, and the `SandboxSession` does not report a failure that explains it.
    SessionStranded,
    /// A work item stays queued although the faults have stopped and a slot is free.
    QueuedItemNotClaimed,
    ObjectLeaked,
    WorkspaceLost,
    /// A session's tool call ran in a workspace that another session has used.
    WorkspaceShared,
    /// A tool call was not served although no fault was injected.
    FailureWithoutFault,
    /// A session's task keeps sending requests without time passing.
    BusyLoop,
}

#[derive(Default)]
pub struct InvariantChecker {
    /// For each session, the UID of the PVC in which its last tool call ran.
    workspace_uids: [Option<u64>; SESSION_COUNT],
    /// For each session, the last time at which its work item was not queued, or could not be claimed.
    unclaimable_at: [Millis; SESSION_COUNT],
}

impl InvariantChecker {
    /// Call this after each step.
    pub fn check_liveness(&mut self, world: &World) -> Result<(), InvariantViolation> {
        let faults = &world.faults;
        let has_fault = faults.is_injecting() || !faults.is_api_available() || !faults.is_kubernetes_available();
        for (index, session) in world.sessions.iter().enumerate() {
            let count_other_runs = || {
                let others = SESSION_NAMES.into_iter().filter(|name| *name != SESSION_NAMES[index]);
                others.filter(|name| get_stored_status(world, name).is_some_and(|status| status.run.is_some())).count()
            };
            // Two claims that both restart for ever must not excuse each other.
            let is_other_item_queued = || world.sessions.iter().all(|other| other.work_state == WorkState::Queued);
            if has_fault
                || session.work_state != WorkState::Queued
                || (count_other_runs() >= world.environment.policy.max_sessions as usize && !is_other_item_queued())
            {
                self.unclaimable_at[index] = faults.now;
            } else if faults.now > self.unclaimable_at[index] + CLAIM_TIMEOUT {
                return Err(InvariantViolation::QueuedItemNotClaimed);
            }
        }
        Ok(())
    }

    /// Checks the tool call that the runner in `pod` has just started.
    pub fn check_call(&mut self, world: &World, pod: &Pod, assignment: Assignment) -> Result<(), InvariantViolation> {
        let pvc_uid = pod.mounted_pvc_uid;
        let previous_pvc_uid = mem::replace(&mut self.workspace_uids[assignment.session_index], pvc_uid);
        let may_have_expired =
            world.environment.policy.idle_retention.is_some() && assignment.instructions.workspace_expired;
        if world.sessions[assignment.session_index].calls.iter().any(|call| call.execution_count > 1) {
            Err(InvariantViolation::CallExecutedTwice)
        } else if previous_pvc_uid.is_some() && previous_pvc_uid != pvc_uid && !may_have_expired {
            Err(InvariantViolation::WorkspaceLost)
        } else if pvc_uid.is_some() && self.workspace_uids.iter().filter(|uid| **uid == pvc_uid).count() > 1 {
            Err(InvariantViolation::WorkspaceShared)
        } else {
            Ok(())
        }
    }

    /// Checks the state in which the schedule has converged.
    pub fn check_final_state(&self, world: &World) -> Result<(), InvariantViolation> {
        for (session, workspace_uid) in world.sessions.iter().zip(self.workspace_uids) {
            let may_have_expired = session.is_archived || world.environment.policy.idle_retention.is_some();
            let is_deleted = |uid| world.kubernetes.pvcs.stored.iter().all(|pvc| pvc.uid != uid);
            if !may_have_expired && workspace_uid.is_some_and(is_deleted) {
                return Err(InvariantViolation::WorkspaceLost);
            }
            // A user message can race with a runner's stop even in a fault-free schedule.
            if world.faults.mode == FaultMode::FaultFree
                && !session.was_stopped_during_turn
                && session.calls.iter().any(|call| call.result != Some(CallResult::Served))
            {
                return Err(InvariantViolation::FailureWithoutFault);
            }
        }
        Ok(())
    }
}

pub fn check_one_runner_per_session(world: &World) -> Result<(), InvariantViolation> {
    let mut has_runner = [false; SESSION_COUNT];
    for pod in &world.pods {
        if let Some(runner) = &pod.runner
            && runner.is_serving()
            && mem::replace(&mut has_runner[runner.assignment.session_index], true)
        {
            return Err(InvariantViolation::TwoServingRunners);
        }
    }
    Ok(())
}

/// Succeeds if every run is over and all of its objects are deleted.
pub fn check_convergence(world: &World) -> Result<(), InvariantViolation> {
    for (session, name) in world.sessions.iter().zip(SESSION_NAMES) {
        let status = get_stored_status(world, name);
        // If the API accepts no results for a stopped work item, only the `SandboxSession` can report the failure.
        let reports_failure =
            session.assumptions.results_need_lease && status.is_some_and(|status| status.reason.is_some());
        let has_run = status.is_some_and(|status| status.run.is_some());
        if session.work_state != WorkState::Stopped || has_run || (session.has_open_turn() && !reports_failure) {
            return Err(InvariantViolation::SessionStranded);
        }
    }
    let is_unreferenced = |pvc_name: &str, session_name: &str| {
        get_stored_status(world, session_name).is_none_or(|status| status.volume_claim.as_deref() != Some(pvc_name))
    };
    let kubernetes = &world.kubernetes;
    let has_leak =
        world.pods.iter().any(|pod| pod.runner.is_some())
            || kubernetes.pods.stored.iter().any(|pod| pod.view.role != Role::Warm)
            || kubernetes.secrets.stored.iter().any(|secret| secret.view.assignment.is_some())
            || kubernetes.pvcs.stored.iter().any(|pvc| {
                pvc.view.session.as_ref().is_some_and(|session_name| is_unreferenced(&pvc.name, session_name))
            });
    if has_leak { Err(InvariantViolation::ObjectLeaked) } else { Ok(()) }
}

fn get_stored_status<'a>(world: &'a World, session_name: &str) -> Option<&'a SessionStatus> {
    world.kubernetes.sessions.get(session_name)?.view.status.as_ref()
}
