use serde_json::{Value, json};

use super::*;

fn build_running_status() -> Value {
    json!({"state": {"running": {"startedAt": "2027-01-01T00:00:00Z"}}})
}

fn build_exited_status(code: i32, reason: &str, message: &str) -> Value {
    json!({"state": {"terminated": {"exitCode": code, "reason": reason, "message": message}}})
}

fn build_view(mut runner: Value, mut sandbox: Value, mut status: Value) -> PodView {
    (runner["name"], sandbox["name"]) = (RUNNER_CONTAINER.into(), SANDBOX_CONTAINER.into());
    status["containerStatuses"] = json!([runner, sandbox]);
    PodView::from_object(
        serde_json::from_value(json!({"spec": {"nodeName": "n", "containers": []}, "status": status})).unwrap(),
    )
}

#[test]
fn only_the_runner_can_report() {
    let report = r#"{"outcome":"Idle","stopped":true,"clean":true,"ranTools":false}"#;
    let forged = build_view(build_running_status(), build_exited_status(0, "Completed", report), json!({}));
    assert!(forged.report.is_none() && !forged.runner_ended);
    let real = build_view(build_exited_status(0, "Completed", report), build_running_status(), json!({}));
    assert_eq!(real.get_outcome(), Some(Outcome::Idle));
    assert!(real.runner_ended);
}

#[test]
fn a_first_crash_is_left_to_the_kubelet_and_a_second_is_not() {
    let mut runner = build_exited_status(137, "OOMKilled", "log tail");
    let first = build_view(runner.clone(), build_running_status(), json!({}));
    assert!(first.crash.is_none() && first.may_have_runner());
    runner["restartCount"] = 1.into();
    let crash = build_view(runner, build_running_status(), json!({})).crash.unwrap();
    assert_eq!(crash, StatusReason::new(Reason::from("OOMKilled"), "container runner exited with code 137: log tail"));
}

#[test]
fn an_image_without_bash_is_a_problem_of_the_template_and_not_a_crash() {
    let mut sandbox = build_exited_status(128, "StartError", "stat /bin/bash: no such file");
    sandbox["restartCount"] = 2.into();
    let pod = build_view(build_running_status(), sandbox, json!({}));
    assert!(pod.crash.is_none());
    assert_eq!(pod.start_problem.unwrap().reason.reason, Reason::ContainerCannotStart);
}

#[test]
fn a_pod_failed_by_the_garbage_collector_may_still_run() {
    let conditions = json!([{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}]);
    let pod = build_view(
        build_running_status(),
        build_running_status(),
        json!({"phase": "Failed", "conditions": conditions}),
    );
    assert!(!pod.runner_ended);
}

#[test]
fn a_pod_on_an_unreachable_node_is_not_healthy() {
    let conditions = json!([{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]);
    assert!(
        !build_view(build_running_status(), build_running_status(), json!({"conditions": conditions})).is_healthy()
    );
    assert!(build_view(build_running_status(), build_running_status(), json!({})).is_healthy());
}

#[test]
fn an_unschedulable_pod_waits_for_an_autoscaler_whatever_the_scheduler_says() {
    for message in [
        "0/3 nodes are available: 1 Insufficient cpu, 2 node(s) didn't match Pod's node affinity/selector.",
        "0/1 nodes are available: pod has unbound immediate PersistentVolumeClaims.",
        "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector.",
        "0/1 nodes are available: 1 node(s) had untolerated taint(s).",
    ] {
        let conditions = json!([{"type": "PodScheduled", "status": "False", "message": message}]);
        let problem = build_view(json!({}), json!({}), json!({"conditions": conditions})).start_problem.unwrap();
        assert_eq!((problem.is_transient, &*problem.reason.message), (true, message));
    }
}

#[test]
fn a_copied_warning_explains_a_pod_only_until_its_volumes_and_network_are_set_up() {
    let find_message = |is_set_up: &str| {
        let metadata = json!({"annotations": {annotation::START_PROBLEM: "FailedMount: no such disk"}});
        let status =
            json!({"phase": "Pending", "conditions": [{"type": "PodReadyToStartContainers", "status": is_set_up}]});
        let view =
            PodView::from_object(serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap());
        view.start_problem.map(|problem| problem.reason.message)
    };
    assert_eq!([find_message("False"), find_message("True")], [Some("FailedMount: no such disk".into()), None]);
}

#[test]
fn the_work_secret_is_found_behind_a_secret_volume_that_a_webhook_added() {
    let volumes = json!([
        {"name": "injected", "secret": {"secretName": "mesh-certificate"}},
        {"name": WORK_SECRET_VOLUME, "secret": {"secretName": "run-1"}},
    ]);
    let pod = serde_json::from_value(json!({"spec": {"containers": [], "volumes": volumes}})).unwrap();
    assert_eq!(PodView::from_object(pod).secret_name, "run-1");
}

#[test]
fn a_failed_seed_container_is_a_start_problem_with_its_own_message() {
    let find_message = |mut seed: Value| {
        seed["name"] = SEED_CONTAINER.into();
        let waiting = json!({"state": {"waiting": {"reason": "PodInitializing"}}});
        let view = build_view(waiting.clone(), waiting, json!({"initContainerStatuses": [seed]}));
        view.start_problem.map(|problem| problem.reason.message)
    };
    let expected = "container sandbox-seed exited with code 1: no space";
    assert_eq!(find_message(build_exited_status(1, "Error", "no space")).as_deref(), Some(expected));
    assert!(find_message(build_exited_status(128, "StartError", "")).unwrap().contains("/bin/bash"));
    assert_eq!(find_message(build_exited_status(0, "Completed", "")), None);
}
