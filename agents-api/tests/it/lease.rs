//! How a lease handles each result of a heartbeat.

use std::assert_matches;
use std::time::Duration;

use agents_api::{ApiError, Error, Heartbeat, HeartbeatOutcome, Lease, NO_HEARTBEAT, WorkState};
use serde_json::json;
use tokio::time::Instant;

fn build_heartbeat(state: WorkState, ttl_seconds: f64) -> Heartbeat {
    Heartbeat { lease_extended: true, state, last_heartbeat: Some("one".into()), ttl_seconds }
}

fn build_precondition_error(state: &str) -> Error {
    let current_state = json!({"state": state, "last_heartbeat": "two", "lease_extended": false});
    let body = json!({"error": {"details": {"current_state": current_state}}});
    Error::from_body(412, &body.to_string())
}

/// Returns a lease whose first heartbeat succeeded at `now`.
fn acquire_lease(ttl_seconds: f64, now: Instant) -> Lease {
    let mut lease = Lease::new(now);
    assert_eq!(lease.expected_last_heartbeat(), NO_HEARTBEAT);
    let outcome = lease.apply_result(Ok(build_heartbeat(WorkState::Active, ttl_seconds)), now, now);
    assert_matches!(outcome, HeartbeatOutcome::Held);
    lease
}

/// Applies a 412 that reports the work item in `state`, and returns whether the conflict is recoverable.
fn is_conflict_recoverable(lease: &mut Lease, state: &str, now: Instant) -> bool {
    match lease.apply_result(Err(build_precondition_error(state)), now, now) {
        HeartbeatOutcome::RecoverableConflict(_) => true,
        HeartbeatOutcome::Conflict(_) => false,
        other => panic!("expected a conflict, got {other:?}"),
    }
}

#[test]
fn the_heartbeat_interval_follows_the_returned_ttl() {
    let now = Instant::now();
    for (ttl_seconds, expected_millis) in [(300.0, 30_000), (3.0, 1000), (1.8, 600), (0.0, 30_000), (1e300, 30_000)] {
        let lease = acquire_lease(ttl_seconds, now);
        assert_eq!(lease.expected_last_heartbeat(), "one");
        assert_eq!((lease.next_heartbeat_at() - now).as_millis(), expected_millis);
    }
}

#[test]
fn no_ttl_makes_heartbeats_more_frequent_than_two_a_second() {
    let now = Instant::now();
    for ttl_seconds in [1.0, 0.3, 0.000_001, f64::MIN_POSITIVE, -1.0, f64::NAN, f64::INFINITY] {
        let lease = acquire_lease(ttl_seconds, now);
        assert!(lease.next_heartbeat_at() - now >= Duration::from_millis(500), "{ttl_seconds}");
        assert!(lease.next_heartbeat_at() < lease.expires_at(), "{ttl_seconds}");
    }
    assert_eq!(Lease::heartbeat_interval(Duration::ZERO), Duration::from_millis(500));
}

#[test]
fn a_conflict_is_recoverable_only_after_a_heartbeat_whose_response_may_be_lost() {
    let now = Instant::now();
    assert!(!is_conflict_recoverable(&mut acquire_lease(300.0, now), "active", now));
    for (error, expected) in [
        (Error::Timeout, true),
        (Error::from_body(502, ""), true),
        (Error::from_body(429, ""), false),
        (Error::Connect("refused".into()), false),
    ] {
        let mut lease = acquire_lease(300.0, now);
        assert_matches!(lease.apply_result(Err(error), now, now), HeartbeatOutcome::Retry);
        assert!(!is_conflict_recoverable(&mut lease, "queued", now));
        assert_eq!(is_conflict_recoverable(&mut lease, "active", now), expected);
        lease.resume_from("two", now);
        assert_eq!((lease.expected_last_heartbeat(), lease.next_heartbeat_at()), ("two", now));
        assert!(!is_conflict_recoverable(&mut lease, "active", now));
    }
}

#[test]
fn failures_are_retried_exactly_until_the_lease_expires() {
    let rate_limited = ApiError { status: 429, retry_after: Some(Duration::from_secs(600)), ..ApiError::default() };
    for error in [Error::Timeout, rate_limited.into(), Error::from_body(409, "")] {
        let mut now = Instant::now();
        let mut lease = acquire_lease(10.0, now);
        let mut retry_count = 0;
        while let HeartbeatOutcome::Retry = lease.apply_result(Err(error.clone()), now, now) {
            retry_count += 1;
            now = lease.next_heartbeat_at();
        }
        assert!((4..30).contains(&retry_count), "{retry_count} retries");
        assert!(now >= lease.expires_at());
        assert!(now - lease.expires_at() < Duration::from_millis(100));
        assert!(!is_conflict_recoverable(&mut lease, "active", now));
    }
}

#[test]
fn stops_and_rejections_have_distinct_outcomes() {
    let now = Instant::now();
    let get_outcome = |result| acquire_lease(300.0, now).apply_result(result, now, now);
    assert_matches!(get_outcome(Ok(build_heartbeat(WorkState::Stopping, 300.0))), HeartbeatOutcome::StopRequested);
    let not_extended = Heartbeat { lease_extended: false, ..build_heartbeat(WorkState::Unknown, 300.0) };
    assert_matches!(get_outcome(Ok(not_extended)), HeartbeatOutcome::StopRequested);
    assert_matches!(get_outcome(Err(build_precondition_error("stopped"))), HeartbeatOutcome::Stopped);
    assert_matches!(get_outcome(Err(Error::from_body(401, ""))), HeartbeatOutcome::Rejected(_));
    assert_matches!(get_outcome(Err(Error::from_body(412, ""))), HeartbeatOutcome::Conflict(_));
}

#[test]
fn a_takeover_is_possible_only_before_the_first_success_and_the_timeout() {
    let now = Instant::now();
    let mut lease = Lease::for_takeover(now);
    assert!(!is_conflict_recoverable(&mut lease, "queued", now));
    assert!(is_conflict_recoverable(&mut lease, "starting", now));
    assert!(is_conflict_recoverable(&mut lease, "active", now));
    lease.apply_result(Ok(build_heartbeat(WorkState::Active, 300.0)), now, now);
    assert!(!is_conflict_recoverable(&mut lease, "active", now));

    let mut timed_out_lease = Lease::for_takeover(now);
    assert!(!is_conflict_recoverable(&mut timed_out_lease, "active", now + Duration::from_secs(30)));
}
