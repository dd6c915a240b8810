//! Deterministic simulation of the operator's session management under seeded schedules of faults.
//!
//! The production state machine, snapshot, token lookup, cache, slot counting, warm Pod selection, retention, garbage
//! collection rules and `Lease` make the decisions. Everything around them is a model that runs on a virtual clock:
//!
//! | Module | Models |
//! |---|---|
//! | `fault_schedule` | the clock, and which faults are injected how often |
//! | `api_session` | one session in the Managed Agents API, under random assumptions about unspecified behaviour |
//! | `kubernetes` | the Kubernetes API server, and the delayed watch events that feed the operator's cache |
//! | `edits` | the restores, deletions and label edits of other cluster users |
//! | `runner`, `node` | the runner in each Pod, and the kubelet |
//! | `world` | all of the above, which outlives an operator process |
//! | `request`, `session_task`, `operator` | the effect of each action, a session's task, and one leader's loops |
//! | `schedule`, `invariants`, `mutation` | one run from a seed, its checks, and the bugs that test those checks |
//!
//! [`environment`] simulates the planner in the same way, and its trace test is `trace_schedule`.
//!
//! `SEED=n cargo test --test simulation replay -- --ignored --nocapture` prints the trace of one schedule.
//! `FIRST_SEED=n` runs another range of seeds than the default one.

mod api_session;
mod edits;
mod environment;
mod fault_schedule;
mod invariants;
mod kubernetes;
mod mutation;
mod node;
mod operator;
mod request;
mod runner;
mod schedule;
mod session_task;
mod world;

use std::{ops::Range, thread};

use invariants::InvariantViolation;
use mutation::Mutation;
use schedule::{Schedule, Statistics};

const SCHEDULE_COUNT: u64 = 100_000;
/// A thread stops after this many failed schedules.
const MAX_REPORTED_FAILURES: usize = 10;
/// Each mutation must be detected within this many schedules.
const MAX_SCHEDULES_PER_MUTATION: u64 = 5_000;

#[derive(Debug, PartialEq)]
struct FailedSchedule {
    seed: u64,
    violation: InvariantViolation,
}

fn run_schedules(seeds: impl Iterator<Item = u64>) -> (Statistics, Vec<FailedSchedule>) {
    let mut total = Statistics::default();
    let mut failures = Vec::new();
    for seed in seeds {
        match Schedule::new(seed, None).run() {
            Ok(statistics) => total += statistics,
            Err(violation) => failures.push(FailedSchedule { seed, violation }),
        }
        if failures.len() == MAX_REPORTED_FAILURES {
            break;
        }
    }
    (total, failures)
}

fn run_schedules_in_parallel(seeds: Range<u64>) -> (Statistics, Vec<FailedSchedule>) {
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let threads: Vec<_> = (0..thread_count)
            .map(|index| seeds.clone().skip(index).step_by(thread_count))
            .map(|thread_seeds| scope.spawn(|| run_schedules(thread_seeds)))
            .collect();
        let mut total = Statistics::default();
        let mut failures = Vec::new();
        for thread in threads {
            let (statistics, thread_failures) = thread.join().unwrap();
            total += statistics;
            failures.extend(thread_failures);
        }
        (total, failures)
    })
}

fn read_seed_variable(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be an unsigned integer, got {value:?}")))
}

#[test]
fn no_schedule_violates_an_invariant() {
    let first_seed = read_seed_variable("FIRST_SEED").unwrap_or(0);
    let (statistics, failures) = run_schedules_in_parallel(first_seed..first_seed + SCHEDULE_COUNT);
    println!("{SCHEDULE_COUNT} schedules: {statistics:?}");
    assert_eq!(failures, []);
    // Schedules in which nothing happens would satisfy every invariant too.
    assert!(statistics.served_calls > 3 * SCHEDULE_COUNT, "{statistics:?}");
    assert!(statistics.refused_calls > SCHEDULE_COUNT / 100, "{statistics:?}");
    assert!(statistics.interrupted_calls > SCHEDULE_COUNT / 100, "{statistics:?}");
    assert!(statistics.warm_starts > SCHEDULE_COUNT / 10, "{statistics:?}");
}

#[test]
fn invariant_checks_detect_each_mutation() {
    for (mutation, expected) in [
        (Mutation::ClearOpenCallsFlag, InvariantViolation::CallExecutedTwice),
        (Mutation::SkipRetirementOfMissingPod, InvariantViolation::TwoServingRunners),
        (Mutation::SkipErrorResults, InvariantViolation::SessionStranded),
        (Mutation::SkipSecretDeletion, InvariantViolation::ObjectLeaked),
        (Mutation::MarkWorkspaceUnused, InvariantViolation::WorkspaceLost),
        (Mutation::IgnoreSessionWithoutStatus, InvariantViolation::QueuedItemNotClaimed),
        (Mutation::RestartClaimOnRedelivery, InvariantViolation::QueuedItemNotClaimed),
        (Mutation::IgnoreStrandedItem, InvariantViolation::SessionStranded),
    ] {
        let is_detected =
            (0..MAX_SCHEDULES_PER_MUTATION).any(|seed| Schedule::new(seed, Some(mutation)).run() == Err(expected));
        assert!(is_detected, "{mutation:?} did not cause {expected:?} in {MAX_SCHEDULES_PER_MUTATION} schedules");
    }
}

#[test]
fn a_seed_determines_its_schedule() {
    assert_eq!(run_schedules(0..200), run_schedules(0..200));
}

#[test]
#[ignore = "prints the trace of the schedule that the SEED variable selects"]
fn replay() {
    let seed = read_seed_variable("SEED").expect("SEED must be set");
    fault_schedule::IS_TRACING.set(true);
    assert_eq!(Schedule::new(seed, None).run().err(), None);
}
