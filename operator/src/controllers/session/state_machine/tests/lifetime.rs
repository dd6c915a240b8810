//! Tests of restores, deletions and redeliveries.

use runner_protocol::{Outcome, Report};

use agents_api::WorkState;

use super::*;
use crate::{
    builders::RunInstructions,
    cache::{AssignmentView, SecretView, StartProblem},
    controllers::session::{StrandedWorkItem, TurnState},
    crd::{StatusReason, annotation},
};

impl Fixture {
    fn store_pvc(&mut self, pvc: PvcView) {
        self.objects.pvcs = build_store(&pvc.name.clone(), pvc);
    }

    pub(super) fn store_secret(&mut self, name: &str, run: u32) {
        let instructions = RunInstructions { run, ..Default::default() };
        let secret = SecretView {
            name: name.into(),
            resource_version: None,
            created_at: START_TIME,
            session: Some(SESSION_NAME.into()),
            pod_uid: None,
            base_url: None,
            assignment: Some(AssignmentView {
                work_id: "work_1".into(),
                work_secret: "".into(),
                custom_headers: None,
                instructions,
            }),
        };
        self.objects.secrets = build_store(name, secret);
    }

    /// Stores the status update that must come next, and returns that status.
    #[track_caller]
    fn complete_status_update(&mut self) -> SessionStatus {
        let update = self.expect_status_update();
        let status = update.status.clone();
        self.store_status(status.clone());
        self.apply_result(&Action::UpdateStatus(Box::new(update)), ActionResult::Succeeded);
        status
    }

    #[track_caller]
    fn complete_action(&mut self, expected_name: &str) {
        let action = self.decide();
        assert_eq!(action.as_str(), expected_name);
        self.apply_result(&action, ActionResult::Succeeded);
    }

    fn is_due(&self) -> bool {
        self.get_next_action_time().is_some_and(|time| time <= self.now.wall)
    }
}

#[test]
fn a_missing_or_statusless_sandbox_session_is_rebuilt_as_used_even_without_an_environment() {
    for is_recreated in [false, true] {
        let mut fixture = Fixture { policy: None, ..Fixture::new() };
        fixture.store_pvc(PvcView { profile: "gpu".into(), ..build_adopted_pvc() });
        if is_recreated {
            fixture.store_status(None);
        }
        assert!(fixture.is_due());
        let expected = SessionStatus { runs: 0, profile: "gpu".into(), ..build_sleeping_status() };
        assert_eq!(fixture.complete_status_update(), expected);
        assert_eq!((fixture.decide(), fixture.get_next_action_time()), (Action::Finish, None));
    }
}

#[test]
fn a_terminating_pvc_gets_no_sandbox_session() {
    let mut fixture = Fixture::new();
    fixture.store_pvc(PvcView { is_terminating: true, ..build_adopted_pvc() });
    assert_eq!((fixture.decide(), fixture.get_next_action_time()), (Action::Finish, None));
}

#[test]
fn a_pvc_without_a_session_id_is_linked_by_the_next_work_item() {
    let mut fixture = Fixture::new();
    fixture.store_pvc(PvcView { session_id: None, session_uid: None, ..build_adopted_pvc() });
    assert!(!fixture.is_due());
    fixture.receive_offer(WorkOffer { warm_pod: Some("warm".into()), ..build_offer() });
    fixture.complete_status_update();
    let status = fixture.complete_status_update();
    assert_eq!((status.volume_claim.as_deref(), status.pod.as_deref()), (Some(OBJECT_NAME), Some("session-next")));
}

#[test]
fn a_rebuilt_status_continues_the_run_whose_secret_exists() {
    let mut fixture = Fixture::with_running_pod();
    fixture.store_secret(OBJECT_NAME, 1);
    fixture.store_status(None);
    let status = fixture.complete_status_update();
    assert_eq!(SessionStatus { retiring: None, ..status }, build_running_status());
}

#[test]
fn a_restored_stop_annotation_does_not_stop_a_later_run() {
    let mut fixture = Fixture::with_status(build_sleeping_status());
    let mut session = SandboxSession::clone(fixture.objects.sessions.get(SESSION_NAME).unwrap());
    session.metadata.annotations = Some([(annotation::STOP.into(), "1".into())].into());
    fixture.objects.sessions = build_store(SESSION_NAME, SandboxSession { status: None, ..session });
    assert_eq!(fixture.expect_status_update().status.runs, 1);
}

#[test]
fn a_restored_status_that_says_unused_does_not_delete_the_pvc() {
    let mut fixture =
        Fixture::with_status(SessionStatus { workspace: WorkspaceState::Unused, ..build_sleeping_status() });
    fixture.store_pvc(PvcView { session_uid: Some("uid-before-the-restore".into()), ..build_adopted_pvc() });
    assert_eq!(fixture.complete_status_update(), build_sleeping_status());
    assert_eq!(fixture.decide(), Action::AdoptPvc);
}

#[test]
fn a_pvc_that_is_restored_after_it_expired_is_linked_and_not_deleted() {
    let discarded_claim = Some(OBJECT_NAME.into());
    let expired = SessionStatus { volume_claim: None, discarded_claim, files_expired: true, ..build_sleeping_status() };
    let mut fixture = Fixture::with_status(expired);
    fixture.advance_clock(Duration::from_hours(48));
    fixture.store_pvc(PvcView { created_at: fixture.now.wall, ..build_adopted_pvc() });
    assert_eq!(
        fixture.complete_status_update(),
        SessionStatus { since: Time(fixture.now.wall), ..build_sleeping_status() }
    );
}

#[test]
fn a_pvc_loses_its_owner_whether_its_session_sleeps_or_runs_and_without_an_environment() {
    for fixture in [Fixture::with_status(build_sleeping_status()), Fixture::with_running_pod()] {
        let mut fixture = Fixture { policy: None, ..fixture };
        fixture.store_pvc(PvcView { has_owner: true, session_id: None, ..build_adopted_pvc() });
        assert_eq!(fixture.decide(), Action::AdoptPvc);
        fixture.store_pvc(build_adopted_pvc());
        assert!(fixture.decide().is_idle() && !fixture.is_due());
    }
}

#[test]
fn a_rebuild_that_keeps_failing_ends_the_task() {
    for failure in [ActionFailure::StaleObservation, ActionFailure::Denied("the namespace is terminating".into())] {
        let mut fixture = Fixture::new();
        fixture.store_pvc(build_adopted_pvc());
        let request_count = (0..20).position(|_| {
            let action = fixture.decide();
            let result = match action {
                Action::UpdateStatus(_) => ActionResult::Failed(failure.clone()),
                _ => ActionResult::Succeeded,
            };
            fixture.apply_result(&action, result);
            action == Action::Finish
        });
        assert_matches!(request_count, Some(..=6));
    }
}

#[test]
fn deleting_the_pvc_of_a_running_session_replaces_its_pod() {
    let mut fixture = Fixture::with_running_pod();
    fixture.store_pvc(PvcView { is_terminating: true, ..build_adopted_pvc() });
    assert_eq!(fixture.expect_status_update().transition, Transition::ReplacePod);
}

#[test]
fn a_redelivery_continues_the_claim_and_its_work_secret_is_stored_after_the_ack() {
    let mut fixture = Fixture::new();
    fixture.receive_offer(build_offer());
    let status = fixture.complete_status_update();
    fixture.complete_action("WriteSecret");
    fixture.store_secret("session-next", status.runs);

    let redelivery = WorkOffer { object_name: "session-other".into(), ..build_offer() };
    assert_eq!(fixture.receive_offer(redelivery), OfferDisposition::UpdateWorkSecret);
    fixture.complete_action("Ack");
    assert!(fixture.machine.needs_work_item());
    fixture.complete_action("WriteSecret");
    assert!(!fixture.machine.needs_work_item());
    assert_eq!(fixture.decide(), Action::CreatePvc);
}

#[test]
fn an_ended_session_whose_item_is_queued_again_gets_no_second_pod() {
    let mut fixture = Fixture::with_running_pod();
    fixture.receive_offer(build_offer());
    assert_eq!(fixture.complete_status_update().phase, Phase::Stopping);
    assert_eq!(fixture.complete_status_update().phase, Phase::Pending);
    fixture.store_secret("session-next", 2);
    fixture.complete_action("Ack");
    let report = Report {
        outcome: Outcome::SessionOver,
        stopped: true,
        clean: true,
        ran_tools: false,
        message: String::new(),
        problems: Vec::new(),
    };
    let exited_pod = PodView { runner_ended: true, report: Some(report), ..build_healthy_pod() };
    fixture.objects.pods = build_store(OBJECT_NAME, exited_pod);
    fixture.complete_status_update();

    let heartbeat = fixture.decide();
    fixture.apply_result(&heartbeat, build_held_result());
    let end_check = fixture.decide();
    assert_matches!(end_check, Action::CallApi(_, ApiCall::GetTurnState));
    fixture.apply_result(&end_check, ActionResult::TurnState(TurnState::SessionEnded));
    assert_eq!(fixture.receive_offer(build_offer()), OfferDisposition::Drop);
    fixture.objects.pods = Arc::default();
    fixture.complete_status_update();
    assert_eq!(fixture.complete_status_update().phase, Phase::Stopping);
}

#[test]
fn a_stranded_item_becomes_a_failing_run_only_if_the_session_has_no_run() {
    let item = StrandedWorkItem { state: WorkState::Starting, work_id: "work_1".into(), base_url: String::new() };
    let mut sleeping = Fixture::with_status(build_sleeping_status());
    sleeping.machine.receive_stranded_item(item.clone());
    let status = sleeping.expect_status_update().status;
    assert_eq!((status.phase, status.reason, status.runs), (Phase::Failing, Some(Reason::WorkItemStranded), 2));

    let mut rebuilt = Fixture::with_status(SessionStatus { runs: 0, ..build_sleeping_status() });
    rebuilt.machine.receive_stranded_item(StrandedWorkItem { state: WorkState::Stopped, ..item.clone() });
    let status = rebuilt.expect_status_update().status;
    assert_eq!((status.phase, status.reason, status.runs), (Phase::Stopping, None, 1));

    let mut running = Fixture::with_running_pod();
    running.machine.receive_stranded_item(item);
    running.complete_action("Watch");
    running.store_status(build_sleeping_status());
    assert_eq!(running.decide(), Action::Finish);
}

#[test]
fn the_unschedulable_reason_is_cleared_once_the_pod_is_scheduled() {
    let mut fixture = Fixture::with_status(SessionStatus { phase: Phase::Starting, ..build_running_status() });
    fixture.store_secret(OBJECT_NAME, 1);
    let starting_pod = PodView { serving_since: None, template_hash: "hash".into(), ..build_healthy_pod() };
    let start_problem = Some(StartProblem { reason: StatusReason::new(Reason::Unschedulable, ""), is_transient: true });
    let unscheduled_pod = PodView { node: NodeState::Unscheduled, start_problem, ..starting_pod.clone() };
    fixture.objects.pods = build_store(OBJECT_NAME, unscheduled_pod);
    assert_eq!(fixture.complete_status_update().reason, Some(Reason::Unschedulable));
    fixture.objects.pods = build_store(OBJECT_NAME, starting_pod);
    assert_eq!(fixture.complete_status_update().reason, None);
}

#[test]
fn a_long_retry_after_pauses_the_session_for_one_minute() {
    let mut fixture = Fixture::with_running_pod();
    let failure = ActionFailure::Indeterminate { retry_after: Duration::from_hours(24) };
    fixture
        .apply_result(&Action::CallApi(Credential::SessionToken, ApiCall::GetTurnState), ActionResult::Failed(failure));
    assert_eq!(fixture.decide(), Action::Tick);
    fixture.advance_clock(Duration::from_secs(60));
    assert_matches!(fixture.decide(), Action::Watch { .. });
}

#[test]
fn a_time_in_the_future_does_not_postpone_the_start_deadline() {
    let mut status = SessionStatus { phase: Phase::Pending, ..build_running_status() };
    status.run.as_mut().unwrap().waiting_since = Time(Timestamp::MAX);
    let mut fixture = Fixture::with_status(status);
    assert_eq!(fixture.complete_status_update().run.unwrap().waiting_since, Time(START_TIME));
}
