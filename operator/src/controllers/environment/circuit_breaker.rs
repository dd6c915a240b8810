//! Detects that a template's Pods do not start, so that a typo in the spec cannot drain the work queue.
//!
//! One stuck Pod opens the breaker. It closes when a Pod of the same template that is at least as new starts to serve,
//! and the warm pool creates that trial Pod. If the trial Pod serves, the problem belonged to one session, such as
//! the zone of its volume. If it is stuck too, the breaker stays open, and the pool replaces the trial Pod at intervals.
//!
//! Pods that start and then fail before running a tool open the breaker too, when there are three in a row.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use runner_protocol::{CANARY_TIMEOUT, Outcome};

use crate::{
    cache::PodView,
    crd::{Reason, StatusReason},
};

/// A runner looks healthy while it retries the canary. A Pod that has served for this time has passed that check.
const CANARY_PROBATION: Duration = CANARY_TIMEOUT.saturating_add(Duration::from_secs(10));
/// A runner that fails at startup has exited within this time.
const RUNNER_PROBATION: Duration = Duration::from_secs(10);
/// The breaker opens when the Pods of this many runs or warm Pods fail in a row. Fewer may be one session's own fault.
const MAX_RUNNER_FAILURES: usize = 3;

/// The circuit breaker of one template.
#[derive(Clone, Debug, Default)]
pub struct CircuitBreaker {
    /// The creation time of the newest Pod that has served.
    newest_success: Option<Timestamp>,
    /// The creation time of the newest Pod that has run a tool, or has served for [`RUNNER_PROBATION`].
    newest_stable_pod: Option<Timestamp>,
    /// The newer Pods that failed without running a tool, by name. A run's replacement Pods share one name.
    runner_failures: BTreeMap<String, StartFailure>,
    /// The breaker is open while this is set.
    failure: Option<StartFailure>,
}

#[derive(Clone, Debug)]
struct StartFailure {
    reason: StatusReason,
    pod_created_at: Timestamp,
    /// How long a trial Pod must serve before it closes the breaker.
    probation: Duration,
}

impl CircuitBreaker {
    /// Updates the breaker from the template's Pods, including recently deleted ones. `startup_timeout` is how long a
    /// Pod may wait for a node or a volume before that counts as a failure.
    pub fn observe_pods(&mut self, pods: &[&PodView], startup_timeout: Duration, now: Timestamp) {
        let start_failures = pods.iter().filter_map(|pod| find_start_failure(pod, startup_timeout, now));
        let failures = start_failures.chain(self.find_repeated_runner_failure(pods, now));
        if let Some(failure) = failures.max_by_key(|failure| failure.pod_created_at)
            && self.failure.as_ref().is_none_or(|known| failure.pod_created_at >= known.pod_created_at)
        {
            // Earlier successes had no probation, so they do not show that those Pods passed the canary check.
            if !failure.probation.is_zero() && self.failure.is_none() {
                self.newest_success = None;
            }
            self.failure = Some(failure);
        }
        let probation = self.failure.as_ref().map_or(Duration::ZERO, |failure| failure.probation);
        let successes = pods.iter().filter(|pod| has_served_for(pod, probation, now));
        self.newest_success = successes.map(|pod| pod.created_at).max().max(self.newest_success);
        self.failure.take_if(|failure| Some(failure.pod_created_at) <= self.newest_success);
    }

    /// Why the breaker is open. `None` while it is closed.
    pub fn get_open_reason(&self) -> Option<&StatusReason> {
        self.failure.as_ref().map(|failure| &failure.reason)
    }

    /// Whether the breaker is open for a failure that shows only some time after a Pod starts to serve.
    pub fn requires_probation(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| !failure.probation.is_zero())
    }

    /// Whether `pod` is older than the Pod that opened the breaker, and so cannot close it.
    pub fn predates_failure(&self, pod: &PodView) -> bool {
        self.failure.as_ref().is_some_and(|failure| pod.created_at < failure.pod_created_at)
    }

    fn find_repeated_runner_failure(&mut self, pods: &[&PodView], now: Timestamp) -> Option<StartFailure> {
        for pod in pods {
            if pod.report.as_ref().is_some_and(|report| report.ran_tools) || has_served_for(pod, RUNNER_PROBATION, now)
            {
                self.newest_stable_pod = self.newest_stable_pod.max(Some(pod.created_at));
            } else if let Some(reason) = find_runner_failure(pod) {
                let failure = StartFailure { reason, pod_created_at: pod.created_at, probation: RUNNER_PROBATION };
                self.runner_failures.insert(pod.name.clone(), failure);
            }
        }
        self.runner_failures.retain(|_, failure| Some(failure.pod_created_at) > self.newest_stable_pod);
        let mut failures: Vec<_> = std::mem::take(&mut self.runner_failures).into_iter().collect();
        failures.sort_by_key(|(_, failure)| std::cmp::Reverse(failure.pod_created_at));
        failures.truncate(MAX_RUNNER_FAILURES);
        let newest = (failures.len() == MAX_RUNNER_FAILURES).then(|| failures[0].1.clone());
        self.runner_failures.extend(failures);
        newest
    }
}

fn has_served_for(pod: &PodView, duration: Duration, now: Timestamp) -> bool {
    pod.is_healthy() && pod.serving_since.is_some_and(|since| since <= now - duration)
}

/// A failure that the Pod's template can have caused, unlike an eviction or a lost lease.
fn find_runner_failure(pod: &PodView) -> Option<StatusReason> {
    let is_own_failure = pod.disruption.is_none() && pod.get_outcome().is_none_or(|outcome| outcome == Outcome::Failed);
    pod.get_failure().filter(|_| is_own_failure)
}

fn find_start_failure(pod: &PodView, startup_timeout: Duration, now: Timestamp) -> Option<StartFailure> {
    let build_failure = |reason, probation| Some(StartFailure { reason, pod_created_at: pod.created_at, probation });
    if pod.has_failed_canary() {
        return build_failure(pod.get_failure()?, CANARY_PROBATION);
    }
    let has_timed_out = now >= pod.created_at + startup_timeout;
    match &pod.start_problem {
        _ if pod.is_deleted() => None,
        Some(problem) if has_timed_out || !problem.is_transient => {
            build_failure(problem.reason.clone(), Duration::ZERO)
        }
        None if pod.is_starting() && has_timed_out => {
            let (name, seconds) = (&pod.name, startup_timeout.as_secs());
            let message = format!("Pod {name} has not started after {seconds}s; `kubectl describe` shows why");
            build_failure(StatusReason::new(Reason::PodNotStarting, message), Duration::ZERO)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use runner_protocol::Report;

    use super::*;
    use crate::cache::StartProblem;

    fn build_pod(created_at: i64) -> PodView {
        PodView { created_at: Timestamp::from_second(created_at).unwrap(), ..Default::default() }
    }

    fn build_serving_pod(created_at: i64) -> PodView {
        let pod = build_pod(created_at);
        PodView { serving_since: Some(pod.created_at), ..pod }
    }

    fn build_misconfigured_pod(created_at: i64) -> PodView {
        let problem = StartProblem { reason: StatusReason::new(Reason::ImagePullFailed, ""), is_transient: false };
        PodView { start_problem: Some(problem), ..build_pod(created_at) }
    }

    fn build_pending_pod(created_at: i64) -> PodView {
        let problem = StartProblem { reason: StatusReason::new(Reason::Unschedulable, ""), is_transient: true };
        PodView { start_problem: Some(problem), ..build_pod(created_at) }
    }

    fn is_open_after(breaker: &mut CircuitBreaker, pods: &[PodView], now: i64) -> bool {
        let pods: Vec<_> = pods.iter().collect();
        breaker.observe_pods(&pods, Duration::from_secs(300), Timestamp::from_second(now).unwrap());
        breaker.get_open_reason().is_some()
    }

    #[test]
    fn the_breaker_stays_open_without_the_failed_pod_and_closes_when_a_newer_pod_serves() {
        let mut breaker = CircuitBreaker::default();
        assert!(is_open_after(&mut breaker, &[build_serving_pod(0), build_misconfigured_pod(10)], 11));
        assert!(is_open_after(&mut breaker, &[build_serving_pod(0)], 1000));
        assert!(!is_open_after(&mut breaker, &[build_serving_pod(1001)], 1002));
    }

    #[test]
    fn a_pending_pod_opens_the_breaker_only_after_the_startup_timeout_and_only_once() {
        let mut breaker = CircuitBreaker::default();
        assert!(!is_open_after(&mut breaker, &[build_pending_pod(10)], 309));
        assert!(is_open_after(&mut breaker, &[build_pending_pod(10)], 310));
        assert!(!is_open_after(&mut breaker, &[build_pending_pod(10), build_serving_pod(311)], 312));
        assert!(!is_open_after(&mut breaker, &[build_pending_pod(10)], 400));
    }

    #[test]
    fn runner_failures_of_three_runs_open_the_breaker_and_those_of_one_run_do_not() {
        let build_crashed_pod = |name: &str, created_at| {
            let crash = Some(StatusReason::new(Reason::from("Error"), ""));
            [PodView { name: name.into(), crash, ..build_pod(created_at) }]
        };
        let mut breaker = CircuitBreaker::default();
        for (name, time) in [("a", 1), ("a", 2), ("a", 3), ("b", 4)] {
            assert!(!is_open_after(&mut breaker, &build_crashed_pod(name, time), time));
        }
        assert!(is_open_after(&mut breaker, &build_crashed_pod("c", 5), 5));
        assert!(is_open_after(&mut breaker, &[build_serving_pod(6)], 15));
        assert!(!is_open_after(&mut breaker, &[build_serving_pod(6)], 16));
        assert!(!is_open_after(&mut breaker, &build_crashed_pod("d", 17), 17));
    }

    #[test]
    fn after_a_canary_failure_only_a_pod_that_outlasts_the_probation_closes_the_breaker() {
        let report = Report {
            outcome: Outcome::NetworkOpen,
            stopped: false,
            clean: true,
            ran_tools: false,
            message: String::new(),
            problems: Vec::new(),
        };
        let unprotected_pod = PodView { report: Some(report), ..build_pod(0) };
        let mut breaker = CircuitBreaker::default();
        assert!(!is_open_after(&mut breaker, &[build_serving_pod(0), build_serving_pod(5)], 10));
        assert!(is_open_after(&mut breaker, &[unprotected_pod, build_serving_pod(5)], 31));
        assert!(is_open_after(&mut breaker, &[build_serving_pod(32)], 60));
        assert!(!is_open_after(&mut breaker, &[build_serving_pod(32)], 72));
    }
}
