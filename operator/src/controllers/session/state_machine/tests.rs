//! Tests of the deadlines, and of the situations that the simulation in `tests/simulation` does not generate.

mod eviction;
mod lifetime;
mod malformed_input;
mod seeding;

use std::{assert_matches, sync::Arc, time::Duration};

use agents_api::{Heartbeat, WorkState};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use tokio::time::Instant;

use super::{
    action::{Action, ActionFailure, ActionResult, ApiCall, Credential, StatusUpdate, Transition},
    machine::{OfferDisposition, StateMachine},
    observation::{Observation, SessionPolicy, WorkOffer},
    results::ActionTiming,
    retention::{get_next_action_time, get_next_end_check_time},
    snapshot::{SessionObject, Snapshot},
};
use crate::{
    cache::{EnvironmentObjects, NodeState, ObjectVersion, PodDeletion, PodView, Presence, PvcView, Store, View},
    clock::Now,
    crd::{Phase, Reason, Retiring, Run, SandboxSession, SessionSpec, SessionStatus, WorkspaceState},
};

const SESSION_NAME: &str = "session";
const SESSION_UID: &str = "session-uid";
/// The name of the run's Pod, Secret and PVC.
const OBJECT_NAME: &str = "session-run";
const START_TIME: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// A state machine with the inputs of its next decision.
struct Fixture {
    machine: StateMachine,
    objects: EnvironmentObjects,
    previous_session: SessionObject,
    policy: Option<SessionPolicy>,
    now: Now,
}

impl Fixture {
    fn new() -> Self {
        let now = Now { wall: START_TIME, monotonic: Instant::now() };
        let policy = SessionPolicy {
            has_persistent_workspace: true,
            has_environment_key: true,
            template_hash: Some("hash".into()),
            max_sessions: 1,
            start_deadline: Duration::from_mins(15),
            max_run_duration: None,
            retention: Duration::from_hours(168),
            idle_retention: None,
        };
        Self {
            machine: StateMachine::new(now.monotonic),
            objects: EnvironmentObjects::default(),
            previous_session: SessionObject::Absent,
            policy: Some(policy),
            now,
        }
    }

    fn with_status(status: SessionStatus) -> Self {
        let mut fixture = Self::new();
        fixture.objects.pvcs = build_store(OBJECT_NAME, build_adopted_pvc());
        fixture.store_status(status);
        fixture
    }

    fn with_running_pod() -> Self {
        let mut fixture = Self::with_status(build_running_status());
        fixture.objects.pods = build_store(OBJECT_NAME, build_healthy_pod());
        fixture
    }

    fn store_status(&mut self, status: impl Into<Option<SessionStatus>>) {
        let session = SandboxSession {
            metadata: ObjectMeta {
                name: Some(SESSION_NAME.into()),
                uid: Some(SESSION_UID.into()),
                ..Default::default()
            },
            spec: SessionSpec { environment_id: "env_1".into(), session_id: "sesn_1".into() },
            status: status.into(),
        };
        self.objects.sessions = build_store(SESSION_NAME, session);
    }

    fn receive_offer(&mut self, offer: WorkOffer) -> OfferDisposition {
        self.machine.receive_offer(offer, self.now.monotonic, self.now.monotonic)
    }

    fn policy_mut(&mut self) -> &mut SessionPolicy {
        self.policy.as_mut().unwrap()
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.now = Now { wall: self.now.wall + duration, monotonic: self.now.monotonic + duration };
    }

    fn decide(&mut self) -> Action {
        let snapshot = Snapshot::capture(&self.objects, SESSION_NAME, self.previous_session.clone());
        self.previous_session = snapshot.session.clone();
        self.machine.decide(&Observation {
            now: self.now,
            snapshot: &snapshot,
            policy: self.policy.as_ref(),
            is_leader: true,
            has_token: true,
            has_slot: false,
            release_requested: false,
        })
    }

    fn apply_result(&mut self, action: &Action, result: ActionResult) {
        let timing = ActionTiming { started_at: self.now.monotonic, finished_at: self.now.monotonic };
        self.machine.apply_result(action, result, timing);
    }

    /// Lets heartbeats and uncached reads succeed, and returns the status update that must follow them.
    #[track_caller]
    fn expect_status_update(&mut self) -> StatusUpdate {
        for _ in 0..10 {
            let action = self.decide();
            let result = match action {
                Action::UpdateStatus(update) => return *update,
                Action::RefreshCache => ActionResult::Succeeded,
                Action::CallApi(_, ApiCall::Heartbeat { .. }) => build_held_result(),
                action => panic!("expected a status update, got {action:?}"),
            };
            self.apply_result(&action, result);
        }
        panic!("expected a status update within 10 actions");
    }

    fn get_next_action_time(&self) -> Option<Timestamp> {
        get_next_action_time(&self.objects, SESSION_NAME, self.policy.as_ref())
    }
}

fn build_store<V: View>(name: &str, view: V) -> Arc<Store<V>> {
    let mut store = Store::default();
    let version = ObjectVersion { uid: format!("{name}-uid"), resource_version: 1 };
    store.insert(name, version, view, Presence::Present, Instant::now());
    Arc::new(store)
}

fn build_sleeping_status() -> SessionStatus {
    SessionStatus {
        runs: 1,
        volume_claim: Some(OBJECT_NAME.into()),
        workspace: WorkspaceState::Used,
        ..SessionStatus::new_sleeping(START_TIME)
    }
}

fn build_running_status() -> SessionStatus {
    let run = Run {
        work_id: "work_1".into(),
        base_url: String::new(),
        profile: String::new(),
        claimed_at: Time(START_TIME),
        waiting_since: Time(START_TIME),
        failures: 0,
    };
    SessionStatus {
        phase: Phase::Running,
        run: Some(run),
        pod: Some(OBJECT_NAME.into()),
        secret: Some(OBJECT_NAME.into()),
        ..build_sleeping_status()
    }
}

fn build_adopted_pvc() -> PvcView {
    PvcView {
        name: OBJECT_NAME.into(),
        created_at: START_TIME,
        session: Some(SESSION_NAME.into()),
        session_id: Some("sesn_1".into()),
        session_uid: Some(SESSION_UID.into()),
        ..Default::default()
    }
}

fn build_healthy_pod() -> PodView {
    PodView {
        name: OBJECT_NAME.into(),
        uid: "pod-uid".into(),
        session: Some(SESSION_NAME.into()),
        node: NodeState::Reachable,
        serving_since: Some(START_TIME),
        ..Default::default()
    }
}

fn build_held_result() -> ActionResult {
    let last_heartbeat = Some("1".into());
    ActionResult::Heartbeat(Ok(Heartbeat {
        lease_extended: true,
        state: WorkState::Active,
        last_heartbeat,
        ttl_seconds: 300.0,
    }))
}

fn build_offer() -> WorkOffer {
    WorkOffer {
        work_id: "work_2".into(),
        base_url: String::new(),
        has_work_secret: true,
        object_name: "session-next".into(),
        profile: Ok(String::new()),
        warm_pod: None,
    }
}

#[test]
fn a_running_session_without_a_limit_watches_without_a_deadline() {
    assert_eq!(Fixture::with_running_pod().decide(), Action::Watch { deadline: None });
}

#[test]
fn a_running_session_watches_until_max_run_duration_and_then_fails() {
    let mut fixture = Fixture::with_running_pod();
    fixture.policy_mut().max_run_duration = Some(Duration::from_secs(60));
    fixture.advance_clock(Duration::from_secs(59));
    assert_eq!(fixture.decide(), Action::Watch { deadline: Some(START_TIME + Duration::from_secs(60)) });

    fixture.advance_clock(Duration::from_secs(1));
    let update = fixture.expect_status_update();
    assert_eq!(update.transition, Transition::ShutDown);
    assert_eq!((update.status.phase, update.status.reason), (Phase::Failing, Some(Reason::MaxRunDurationExceeded)));
}

#[test]
fn a_running_session_with_a_retiring_pod_watches_with_a_deadline() {
    let mut fixture = Fixture::with_running_pod();
    let retiring = Some(Retiring { pod: "session-previous".into(), uid: None, ended: false });
    fixture.store_status(SessionStatus { retiring, ..build_running_status() });
    assert_matches!(fixture.decide(), Action::Watch { deadline: Some(_) });
}

#[test]
fn deleting_the_sandbox_session_during_a_run_fails_the_run() {
    let mut fixture = Fixture::with_running_pod();
    assert_matches!(fixture.decide(), Action::Watch { .. });
    fixture.objects.sessions = Arc::default();
    let status = fixture.expect_status_update().status;
    assert_eq!((status.phase, status.reason), (Phase::Failing, Some(Reason::SandboxSessionDeleted)));
    assert_eq!(status.retiring.unwrap().pod, OBJECT_NAME);
}

#[test]
fn a_pod_that_a_finalizer_keeps_is_replaced_under_another_name() {
    let retiring = Some(Retiring { pod: OBJECT_NAME.into(), uid: Some("pod-uid".into()), ended: true });
    let mut fixture = Fixture::with_status(SessionStatus { phase: Phase::Pending, retiring, ..build_running_status() });
    let pod = PodView { deletion: Some(PodDeletion::Forced(START_TIME)), runner_ended: true, ..build_healthy_pod() };
    fixture.objects.pods = build_store(OBJECT_NAME, pod);
    fixture.advance_clock(Duration::from_secs(15));
    let update = fixture.expect_status_update();
    assert_eq!(update.transition, Transition::FinishRetirement { uid: Some("pod-uid".into()) });
    assert_eq!((update.status.pod.as_deref(), update.status.retiring), (Some("session-runn"), None));
}

#[test]
fn a_conflict_keeps_the_offer_and_a_timeout_drops_it() {
    for (failure, expected_has_offer) in
        [(ActionFailure::StaleObservation, true), (ActionFailure::Indeterminate { retry_after: Duration::ZERO }, false)]
    {
        let mut fixture = Fixture::new();
        fixture.receive_offer(build_offer());
        let update = fixture.expect_status_update();
        assert_eq!(update.transition, Transition::StartRun);
        fixture.apply_result(&Action::UpdateStatus(Box::new(update)), ActionResult::Failed(failure));
        assert_eq!(fixture.machine.has_offer(), expected_has_offer);
        fixture.advance_clock(Duration::from_secs(1));
        assert_eq!(fixture.decide(), Action::RefreshCache);
    }
}

#[test]
fn a_work_item_without_a_secret_is_acked_as_a_failing_run() {
    let mut fixture = Fixture::new();
    fixture.receive_offer(WorkOffer { has_work_secret: false, ..build_offer() });
    let update = fixture.expect_status_update();
    assert_eq!((update.status.phase, &update.status.reason), (Phase::Failing, &Some(Reason::NoWorkSecret)));
    fixture.store_status(update.status.clone());
    fixture.apply_result(&Action::UpdateStatus(Box::new(update)), ActionResult::Succeeded);
    assert_eq!(fixture.decide(), Action::CallApi(Credential::EnvironmentKey, ApiCall::Ack));
}

#[test]
fn the_state_machine_acts_exactly_at_the_next_retention_time() {
    let sleeping = build_sleeping_status();
    for (status, expected_delay, expected_action) in [
        (sleeping.clone(), Duration::from_hours(2), "UpdateStatus"),
        (SessionStatus { phase: Phase::Ended, ..sleeping.clone() }, Duration::from_hours(168), "UpdateStatus"),
        (SessionStatus { volume_claim: None, ..sleeping }, Duration::from_hours(1), "DeleteSession"),
    ] {
        let mut fixture = Fixture::with_status(status.clone());
        if status.volume_claim.is_none() {
            fixture.objects.pvcs = Arc::default();
        }
        fixture.policy_mut().idle_retention = Some(Duration::from_hours(2));
        assert_eq!(fixture.get_next_action_time(), Some(START_TIME + expected_delay));
        fixture.advance_clock(expected_delay - Duration::from_millis(1));
        assert_eq!(fixture.decide(), Action::Finish);
        fixture.advance_clock(Duration::from_millis(1));
        assert_eq!(fixture.decide().as_str(), expected_action);
    }
}

#[test]
fn retention_is_never_due_during_a_run_without_idle_retention_or_without_an_environment() {
    assert_eq!(Fixture::with_running_pod().get_next_action_time(), None);
    assert_eq!(Fixture::with_status(build_sleeping_status()).get_next_action_time(), None);
    let ended = Fixture::with_status(SessionStatus { phase: Phase::Ended, ..build_sleeping_status() });
    assert_eq!(Fixture { policy: None, ..ended }.get_next_action_time(), None);
}

#[test]
fn a_discarded_pvc_is_deleted_immediately_even_without_an_environment() {
    let status =
        SessionStatus { volume_claim: None, discarded_claim: Some(OBJECT_NAME.into()), ..build_sleeping_status() };
    let mut fixture = Fixture { policy: None, ..Fixture::with_status(status) };
    assert!(fixture.get_next_action_time().unwrap() <= START_TIME);
    assert_eq!(fixture.decide(), Action::DeleteDiscardedPvc);
}

#[test]
fn the_end_check_interval_doubles_from_one_minute_to_one_day() {
    let status = build_sleeping_status();
    let after_minutes = |minutes| START_TIME + Duration::from_mins(minutes);
    assert_eq!(get_next_end_check_time(&status, START_TIME - Duration::from_mins(5)), Some(after_minutes(1)));
    for (checked_until, expected) in [(0, 1), (1, 2), (4, 8), (7, 8), (1024, 1440), (1440, 2880), (10_000, 10_080)] {
        assert_eq!(get_next_end_check_time(&status, after_minutes(checked_until)), Some(after_minutes(expected)));
    }
    assert_eq!(get_next_end_check_time(&SessionStatus { volume_claim: None, ..status }, START_TIME), None);
}
