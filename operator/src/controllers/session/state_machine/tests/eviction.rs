//! Tests of what the status and the agent learn about a Pod that the kubelet has ended.

use runner_protocol::{Outcome, Report};

use super::*;
use crate::controllers::session::state_machine::PodDeleteMode;

const MESSAGE: &str = "Pod ephemeral local storage usage exceeds the total limit of containers 5Gi.";

fn build_ended_pod(outcome: Outcome) -> PodView {
    let report =
        Report { outcome, stopped: false, clean: true, ran_tools: true, message: String::new(), problems: Vec::new() };
    PodView { runner_ended: true, serving_since: None, report: Some(report), ..build_healthy_pod() }
}

impl Fixture {
    /// A run that has recorded the exit of `pod`, and is about to replace it.
    fn with_retiring_pod(pod: PodView) -> Self {
        let retiring = Some(Retiring { pod: OBJECT_NAME.into(), uid: Some(pod.uid.clone()), ended: true });
        let mut fixture =
            Self::with_status(SessionStatus { phase: Phase::Pending, retiring, ..build_running_status() });
        fixture.objects.pods = build_store(OBJECT_NAME, pod);
        fixture
    }

    fn decide_after_heartbeats(&mut self) -> Action {
        for _ in 0..10 {
            match self.decide() {
                action @ Action::CallApi(_, ApiCall::Heartbeat { .. }) => {
                    self.apply_result(&action, build_held_result())
                }
                Action::RefreshCache => self.apply_result(&Action::RefreshCache, ActionResult::Succeeded),
                action => return action,
            }
        }
        panic!("expected another action within 10 heartbeats and reads");
    }
}

#[test]
fn an_eviction_that_only_an_event_shows_reaches_the_status_and_the_next_runner() {
    let mut fixture = Fixture::with_retiring_pod(build_ended_pod(Outcome::Cancelled));
    let lookup = fixture.decide_after_heartbeats();
    assert_eq!(lookup, Action::GetEviction { pod_uid: "pod-uid".into() });
    fixture.apply_result(&lookup, ActionResult::Evicted(format!("{MESSAGE} ")));

    let status = fixture.expect_status_update().status;

    let exit = status.last_exit.as_ref().unwrap();
    assert_eq!((exit.reason.as_str(), exit.message.as_str()), ("Evicted", MESSAGE));
    assert!(status.to_instructions().was_evicted);
    fixture.store_status(status.clone());
    assert_eq!(fixture.decide_after_heartbeats(), Action::DeleteRetiringPod(PodDeleteMode::SidecarsOnly));
    assert_eq!(status.with_runner_exit(&build_ended_pod(Outcome::Idle), START_TIME).eviction, None);
}

#[test]
fn a_lookup_that_fails_or_finds_nothing_is_not_repeated() {
    let timeout = ActionResult::Failed(ActionFailure::Indeterminate { retry_after: Duration::ZERO });
    for result in [ActionResult::Succeeded, timeout] {
        let mut fixture = Fixture::with_retiring_pod(build_ended_pod(Outcome::Cancelled));
        let lookup = fixture.decide_after_heartbeats();
        fixture.apply_result(&lookup, result);
        fixture.advance_clock(Duration::from_secs(1));
        assert_eq!(fixture.decide_after_heartbeats(), Action::DeleteRetiringPod(PodDeleteMode::SidecarsOnly));
    }
}

#[test]
fn a_pod_that_became_idle_or_was_deleted_needs_no_lookup() {
    let deleted_pod =
        PodView { deletion: Some(PodDeletion::Graceful(START_TIME)), ..build_ended_pod(Outcome::Cancelled) };
    for pod in [build_ended_pod(Outcome::Idle), deleted_pod] {
        assert_ne!(Fixture::with_retiring_pod(pod).decide_after_heartbeats().as_str(), "GetEviction");
    }
}

#[test]
fn each_later_pod_of_an_ephemeral_workspace_tells_the_agent_that_its_files_are_gone() {
    let ephemeral = SessionStatus { volume_claim: None, ..build_running_status() };
    assert!(ephemeral.to_instructions().workspace_expired);
    assert!(!SessionStatus { workspace: WorkspaceState::Unused, ..ephemeral }.to_instructions().workspace_expired);
    assert!(!build_running_status().to_instructions().workspace_expired);
}
