//! Tests of `status.seededTemplate`, which lets a resume omit the seed container.

use super::*;
use crate::{cache::StartProblem, crd::StatusReason};

fn build_seeded_status() -> SessionStatus {
    SessionStatus { seeded_template: "hash".into(), ..build_running_status() }
}

#[test]
fn a_workspace_counts_as_seeded_once_a_pod_with_the_seed_container_serves() {
    for (has_seed_container, expected) in [(true, "hash"), (false, "")] {
        let mut fixture = Fixture::with_status(SessionStatus { phase: Phase::Starting, ..build_running_status() });
        let pod = PodView { template_hash: "hash".into(), has_seed_container, ..build_healthy_pod() };
        fixture.objects.pods = build_store(OBJECT_NAME, pod);
        fixture.store_secret(OBJECT_NAME, 1);
        let status = fixture.expect_status_update().status;
        assert_eq!((status.phase, status.seeded_template.as_str()), (Phase::Running, expected));
    }
}

#[test]
fn a_pod_that_cannot_start_without_the_seed_container_is_replaced_by_one_with_it() {
    for (has_seed_container, expected) in [(false, (Phase::Pending, "")), (true, (Phase::Starting, "hash"))] {
        let mut fixture = Fixture::with_status(SessionStatus { phase: Phase::Starting, ..build_seeded_status() });
        let reason = StatusReason::new(Reason::ContainerCannotStart, "not a directory");
        let start_problem = Some(StartProblem { reason, is_transient: false });
        let pod = PodView { has_seed_container, serving_since: None, start_problem, ..build_healthy_pod() };
        fixture.objects.pods = build_store(OBJECT_NAME, pod);
        fixture.store_secret(OBJECT_NAME, 1);
        let status = fixture.expect_status_update().status;
        assert_eq!((status.phase, status.seeded_template.as_str()), expected);
    }
}

#[test]
fn a_new_pvc_and_the_pvc_of_a_lost_pod_are_seeded_again() {
    assert_eq!(build_seeded_status().with_empty_workspace().seeded_template, "");
    assert_eq!(build_seeded_status().with_unclean_exit().seeded_template, "");
}
