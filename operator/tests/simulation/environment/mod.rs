//! The second part of the simulation: one environment's planner, poll decision, readiness and circuit breakers.
//!
//! The session's protocol is left to the first part. Here a claimed work item only needs a Pod that starts.
//!
//! | Module | Models |
//! |---|---|
//! | `faults` | what keeps each profile's Pods from starting, and until when |
//! | `cluster` | the scheduler, the node autoscaler, the kubelet, and the objects in the operator's cache |
//! | `leader` | the reconciler, the poller and the sessions |
//! | `schedule` | one run from a seed, and its liveness checks |

mod cluster;
mod faults;
mod leader;
mod schedule;

use leader::Mutation;
use schedule::{LivenessViolation, Statistics, run_schedule};

const SCHEDULE_COUNT: u64 = 300;

#[test]
fn every_work_item_that_can_be_served_is_served() {
    let first_seed = crate::read_seed_variable("FIRST_SEED").unwrap_or(0);
    let mut total = Statistics::default();
    for seed in first_seed..first_seed + SCHEDULE_COUNT {
        assert_eq!(run_schedule(seed, None, &mut total), Ok(()), "seed {seed}");
    }
    println!("{SCHEDULE_COUNT} schedules: {total:?}");
    // Schedules in which nothing happens would pass every check too.
    let Statistics { served_items, failed_items, deferred_polls, not_ready_steps } = total;
    assert!(served_items > 5 * SCHEDULE_COUNT, "{total:?}");
    assert!(failed_items.min(deferred_polls).min(not_ready_steps) > SCHEDULE_COUNT / 10, "{total:?}");
}

#[test]
fn liveness_checks_detect_each_mutation() {
    for (mutation, expected) in [
        (Mutation::BlockEveryProfile, LivenessViolation::WorkItemNotServed),
        (Mutation::KeepStuckWarmPods, LivenessViolation::WorkItemNotServed),
        (Mutation::KeepReadyStatus, LivenessViolation::ReadyWhileNothingCanBeServed),
    ] {
        let is_detected = (0..SCHEDULE_COUNT)
            .any(|seed| run_schedule(seed, Some(mutation), &mut Statistics::default()) == Err(expected));
        assert!(is_detected, "{mutation:?} did not cause {expected:?} in {SCHEDULE_COUNT} schedules");
    }
}

#[test]
#[ignore = "prints the trace of the schedule that the SEED variable selects"]
fn trace_schedule() {
    let seed = crate::read_seed_variable("SEED").expect("SEED must be set");
    crate::fault_schedule::IS_TRACING.set(true);
    assert_eq!(run_schedule(seed, None, &mut Statistics::default()), Ok(()));
}
