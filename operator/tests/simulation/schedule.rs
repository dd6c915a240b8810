//! Runs one schedule from its seed until the system has converged or an invariant is violated.

use std::ops::AddAssign;

use sandbox_operator::crd::{SandboxSession, annotation};

use crate::{
    api_session::{CallResult, SESSION_NAMES},
    edits::inject_edits,
    fault_schedule::{Millis, trace},
    invariants::{InvariantChecker, InvariantViolation, check_convergence, check_one_runner_per_session},
    mutation::Mutation,
    operator::{Operator, WARM_POD_PREFIX},
    request::DelayedRequest,
    world::World,
};

/// How long the system may take to converge after the last fault. It is several times the longest chain of timeouts.
const CONVERGENCE_TIMEOUT: Millis = 2 * 60 * 60 * 1000;

#[derive(Debug, Default, PartialEq)]
pub struct Statistics {
    pub served_calls: u64,
    pub interrupted_calls: u64,
    /// Calls that the operator answered with an error.
    pub refused_calls: u64,
    pub warm_starts: u64,
}

impl AddAssign for Statistics {
    fn add_assign(&mut self, other: Self) {
        self.served_calls += other.served_calls;
        self.interrupted_calls += other.interrupted_calls;
        self.refused_calls += other.refused_calls;
        self.warm_starts += other.warm_starts;
    }
}

pub struct Schedule {
    world: World,
    /// The current leader. `None` during a failover.
    operator: Option<Operator>,
    failover_ends_at: Millis,
    delayed_requests: Vec<DelayedRequest>,
    checker: InvariantChecker,
    warm_starts: u64,
}

impl Schedule {
    pub fn new(seed: u64, mutation: Option<Mutation>) -> Self {
        fastrand::seed(seed);
        Self {
            world: World::generate(mutation),
            operator: None,
            failover_ends_at: 0,
            delayed_requests: Vec::new(),
            checker: InvariantChecker::default(),
            warm_starts: 0,
        }
    }

    pub fn run(mut self) -> Result<Statistics, InvariantViolation> {
        loop {
            self.run_step()?;
            let faults = &self.world.faults;
            if faults.is_injecting() {
                continue;
            }
            match check_convergence(&self.world) {
                Ok(()) if self.delayed_requests.is_empty() => break,
                Err(violation) if faults.now >= faults.injection_ends_at + CONVERGENCE_TIMEOUT => {
                    return Err(violation);
                }
                _ => {}
            }
        }
        self.checker.check_final_state(&self.world)?;
        Ok(self.collect_statistics())
    }

    fn run_step(&mut self) -> Result<(), InvariantViolation> {
        self.world.faults.advance_clock();
        self.run_users();
        inject_edits(&mut self.world);
        self.deliver_delayed_requests();
        self.inject_operator_faults();
        self.run_operator()?;
        self.run_pods()?;
        self.checker.check_liveness(&self.world)?;
        check_one_runner_per_session(&self.world)
    }

    /// Advances each session, and injects what users and administrators do.
    fn run_users(&mut self) {
        let World { faults, sessions, kubernetes, environment, .. } = &mut self.world;
        for (session, name) in sessions.iter_mut().zip(SESSION_NAMES) {
            session.advance_to(faults.now);
            let message_rate = if session.has_open_turn() { 0.01 } else { 0.15 };
            if faults.occurs_in_step(message_rate) {
                trace!(faults, "{name}: user message while the work item is {:?}", session.work_state);
                session.send_user_message();
            } else if faults.occurs_in_step(faults.rates.token_revocation) {
                trace!(faults, "{name}: tokens revoked");
                session.revoke_tokens();
            } else if faults.occurs_in_step(faults.rates.session_archival) {
                trace!(faults, "{name}: archived");
                session.archive_session();
            } else if faults.occurs_in_step(faults.rates.external_stop) {
                trace!(faults, "{name}: stop requested");
                if fastrand::bool() {
                    session.request_graceful_stop();
                } else {
                    kubernetes.sessions.update(name, |_| true, set_stop_annotation).ok();
                }
            }
        }
        if faults.occurs_in_step(faults.rates.template_change) {
            environment.policy.template_hash = Some(faults.now.to_string());
        }
    }

    fn deliver_delayed_requests(&mut self) {
        let now = self.world.faults.now;
        for DelayedRequest { mut request, .. } in
            self.delayed_requests.extract_if(.., |delayed| now >= delayed.arrives_at)
        {
            let result = request.execute(&mut self.world);
            let session_name = SESSION_NAMES[request.session_index];
            trace!(self.world.faults, "{session_name}: delayed {:?} -> {result:?}", request.action);
        }
    }

    fn inject_operator_faults(&mut self) {
        let faults = &self.world.faults;
        let is_frozen = faults.occurs_in_step(faults.rates.operator_freeze);
        let Some(operator) = self.operator.take_if(|_| is_frozen || faults.occurs_in_step(faults.rates.operator_crash))
        else {
            return;
        };
        trace!(faults, "the leader {}", if is_frozen { "freezes" } else { "crashes" });
        // A frozen leader sends its in-flight requests when it resumes, before it learns that it has lost its lease.
        // Each request of a crashed leader may or may not have been sent.
        let (failover_duration, request_delay) =
            if is_frozen { (10_000..12_000, 10_000..25_000) } else { (300..12_000, 0..300) };
        self.failover_ends_at = faults.draw_time_after(failover_duration);
        for request in operator.into_in_flight_requests().filter(|_| is_frozen || fastrand::bool()) {
            let arrives_at = faults.draw_time_after(request_delay.clone());
            self.delayed_requests.push(DelayedRequest { request, arrives_at });
        }
    }

    fn run_operator(&mut self) -> Result<(), InvariantViolation> {
        let World { faults, kubernetes, .. } = &mut self.world;
        if self.operator.is_none() && faults.now >= self.failover_ends_at && faults.is_kubernetes_available() {
            trace!(faults, "a new leader starts");
            kubernetes.rebuild_cache(faults.clock.monotonic);
            self.operator = Some(Operator::default());
        }
        match &mut self.operator {
            Some(operator) => operator.run_step(&mut self.world, &mut self.delayed_requests),
            None => Ok(()),
        }
    }

    fn run_pods(&mut self) -> Result<(), InvariantViolation> {
        for index in 0..self.world.pods.len() {
            let World { pods, kubernetes, sessions, faults, environment, .. } = &mut self.world;
            let Some(assignment) = pods[index].run_step(kubernetes, sessions, faults, environment.max_idle) else {
                continue;
            };
            let (pod, session_index) = (&self.world.pods[index], assignment.session_index);
            let call_index = self.world.sessions[session_index].calls.len() - 1;
            trace!(self.world.faults, "  {}: runs call {call_index} of {}", pod.name, SESSION_NAMES[session_index]);
            self.warm_starts += u64::from(pod.name.starts_with(WARM_POD_PREFIX) && call_index == 0);
            self.checker.check_call(&self.world, pod, assignment)?;
        }
        self.world.pods.retain(|pod| pod.exists(&self.world.kubernetes));
        Ok(())
    }

    fn collect_statistics(&self) -> Statistics {
        let calls = self.world.sessions.iter().flat_map(|session| &session.calls);
        let count_calls = |result| calls.clone().filter(|call| call.result == Some(result)).count() as u64;
        Statistics {
            served_calls: count_calls(CallResult::Served),
            interrupted_calls: count_calls(CallResult::Interrupted),
            refused_calls: count_calls(CallResult::NoSandbox),
            warm_starts: self.warm_starts,
        }
    }
}

/// Does what `kubectl sandbox stop` does.
fn set_stop_annotation(session: &mut SandboxSession, resource_version: u64) {
    let run_number = session.status.as_ref().map_or(0, |status| status.runs);
    session.metadata.annotations = Some([(annotation::STOP.into(), run_number.to_string())].into());
    session.metadata.resource_version = Some(resource_version.to_string());
}
