//! A seeded property test: no status, object, policy or response makes the state machine panic or spin.

use agents_api::{ApiError, WorkState};
use serde_json::{Value, json};

use super::*;
use crate::{
    cache::{Decoded, StartProblem},
    controllers::session::{StrandedWorkItem, TurnState},
    crd::StatusReason,
};

const SEED_COUNT: u64 = 3000;
const DECISIONS_PER_SEED: usize = 40;

fn choose<T, const N: usize>(choices: [T; N]) -> T {
    fastrand::choice(choices).unwrap()
}

fn draw_time() -> Timestamp {
    choose([Timestamp::MIN, Timestamp::UNIX_EPOCH, START_TIME, START_TIME, Timestamp::MAX])
}

fn draw_duration() -> Duration {
    choose([Duration::ZERO, Duration::from_secs(60), Duration::from_secs(i64::MAX as u64), Duration::MAX])
}

/// Returns a status as the API server can store it, which is not always one that the Rust type can hold.
fn draw_stored_status() -> Value {
    let unreadable_or =
        |readable: Value, unreadable: Value| if fastrand::u8(..40) == 0 { unreadable } else { readable };
    let time = || unreadable_or(json!(Time(draw_time())), json!("9999-12-31T23:59:59Z"));
    let count = || unreadable_or(json!(choose([0, 1, 2, u32::MAX])), choose([json!(-1), json!(u64::MAX)]));
    let name = || choose([Value::Null, json!(OBJECT_NAME), json!(OBJECT_NAME), json!("")]);
    let optional = |value: Value| if fastrand::u8(..3) == 0 { Value::Null } else { value };
    json!({
        "phase": choose(["Pending", "Starting", "Running", "Stopping", "Failing", "Sleeping", "Ended"]),
        "since": time(),
        "reason": optional(json!(fastrand::choice(Reason::NAMED).unwrap())),
        "runs": count(),
        "run": optional(json!({"workId": "", "baseUrl": "", "claimedAt": time(), "waitingSince": time(), "failures": count()})),
        "pod": name(),
        "secret": name(),
        "retiring": optional(json!({"pod": OBJECT_NAME, "uid": optional(json!("pod-uid")), "ended": fastrand::bool()})),
        "volumeClaim": name(),
        "discardedClaim": name(),
        "workspace": choose(["Used", "Unused"]),
    })
}

fn draw_fixture() -> Fixture {
    let mut fixture = Fixture::new();
    let spec = json!({"environmentId": "env_1", "sessionId": "sesn_1"});
    let stored = json!({"metadata": {}, "spec": spec, "status": draw_stored_status()});
    fixture.store_status(serde_json::from_value::<Decoded<SandboxSession>>(stored).unwrap().0.unwrap().status);
    let reason = StatusReason::new(Reason::Unschedulable, "");
    let pod = PodView {
        created_at: draw_time(),
        serving_since: fastrand::bool().then(draw_time),
        start_problem: fastrand::bool().then(|| StartProblem { reason: reason.clone(), is_transient: true }),
        crash: fastrand::bool().then_some(reason),
        runner_ended: fastrand::bool(),
        deletion: choose([None, Some(PodDeletion::Graceful(draw_time())), Some(PodDeletion::Forced(draw_time()))]),
        ..build_healthy_pod()
    };
    fixture.objects.pods = choose([Arc::default(), build_store(OBJECT_NAME, pod)]);
    let pvc = PvcView { created_at: draw_time(), is_terminating: fastrand::bool(), ..build_adopted_pvc() };
    fixture.objects.pvcs = choose([Arc::default(), build_store(OBJECT_NAME, pvc)]);
    let policy = SessionPolicy {
        start_deadline: draw_duration(),
        max_run_duration: fastrand::bool().then(draw_duration),
        retention: draw_duration(),
        idle_retention: fastrand::bool().then(draw_duration),
        ..fixture.policy_mut().clone()
    };
    Fixture { policy: (fastrand::u8(..4) > 0).then_some(policy), ..fixture }
}

fn draw_result(action: &Action) -> ActionResult {
    let ttl_seconds = choose([f64::NAN, f64::INFINITY, f64::MAX, -1.0, 0.0, 1e-9, 300.0]);
    match action {
        Action::CallApi(_, ApiCall::Heartbeat { .. }) if fastrand::bool() => {
            let state = choose([WorkState::Queued, WorkState::Active, WorkState::Stopping, WorkState::Stopped]);
            ActionResult::Heartbeat(Ok(Heartbeat {
                lease_extended: fastrand::bool(),
                state,
                last_heartbeat: None,
                ttl_seconds,
            }))
        }
        Action::CallApi(_, ApiCall::Heartbeat { .. }) => {
            let current_state = json!({"state": choose(["queued", "active", "?"]), "ttl_seconds": ttl_seconds});
            ActionResult::Heartbeat(Err(ApiError {
                status: choose([400, 401, 409, 412, 412, 429, 500]),
                details: choose([json!({"current_state": current_state}), json!({"current_state": 1})]),
                retry_after: Some(Duration::from_hours(24)),
                ..Default::default()
            }
            .into()))
        }
        _ if !action.is_idle() && fastrand::u8(..8) == 0 => ActionResult::Failed(choose([
            ActionFailure::StaleObservation,
            ActionFailure::Denied(String::new()),
            ActionFailure::Unauthorized,
            ActionFailure::Indeterminate { retry_after: draw_duration() },
        ])),
        Action::CallApi(_, ApiCall::GetTurnState) => ActionResult::TurnState(choose([
            TurnState::SessionEnded,
            TurnState::Idle { since: Some(draw_time()) },
            TurnState::AwaitingToolResults,
        ])),
        _ => ActionResult::Succeeded,
    }
}

#[test]
fn no_input_causes_a_panic_or_an_endless_series_of_status_updates() {
    let mut update_count = 0;
    for seed in 0..SEED_COUNT {
        fastrand::seed(seed);
        let mut fixture = draw_fixture();
        let mut consecutive_update_count = 0;
        match fastrand::u8(..4) {
            0 => drop(fixture.receive_offer(build_offer())),
            1 => fixture.machine.receive_stranded_item(StrandedWorkItem {
                state: choose([WorkState::Starting, WorkState::Stopped]),
                work_id: "".into(),
                base_url: "".into(),
            }),
            _ => {}
        }
        for _ in 0..DECISIONS_PER_SEED {
            fixture.get_next_action_time();
            let action = fixture.decide();
            let result = draw_result(&action);
            match (&action, &result) {
                (Action::UpdateStatus(update), ActionResult::Succeeded) => {
                    get_next_end_check_time(&update.status, draw_time());
                    fixture.store_status(update.status.clone());
                    (update_count, consecutive_update_count) = (update_count + 1, consecutive_update_count + 1);
                    assert!(consecutive_update_count < 12, "seed {seed}: {:?}", update.status);
                }
                (Action::RefreshCache, _) => {}
                _ => consecutive_update_count = 0,
            }
            // A task that finishes would never ack its work item.
            assert!(action != Action::Finish || !fixture.machine.has_offer(), "seed {seed}");
            fixture.apply_result(&action, result);
            if action.is_idle() {
                fixture.advance_clock(Duration::from_secs(choose([1, 30, 1000])));
            }
        }
    }
    assert!(update_count > SEED_COUNT, "{update_count}");
}
