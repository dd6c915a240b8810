"""The audit detects each kind of invariant violation."""

from chaos import audit
from chaos.audit import NamespaceState, SessionHistory
from harness.cluster import PVC_KIND, SESSION_LABEL


def test_audit_finds_stranded_sessions_repeated_calls_and_lost_writes():
    histories = [
        SessionHistory("correct", succeeded_markers=["a"], failed_markers=["b", "c"], logged_markers=["a", "b"]),
        SessionHistory("repeated", failed_markers=["d"], logged_markers=["d", "d"]),
        SessionHistory("lost-write", succeeded_markers=["e"], logged_markers=[]),
        SessionHistory("hung", succeeded_markers=["f"]),
    ]

    assert audit.find_stranded_sessions(histories, ["unstopped"]) == ["hung", "unstopped"]
    assert (audit.find_repeated_calls(histories), audit.find_lost_writes(histories)) == (["d"], ["e"])


def test_audit_finds_concurrent_runners_of_one_session():
    def build_pod_event(uid, state):
        status = {"containerStatuses": [{"name": "runner", "state": {state: {}}}]}
        return {
            "type": "MODIFIED",
            "object": {"metadata": {"uid": uid, "labels": {SESSION_LABEL: "s"}}, "status": status},
        }

    assert (
        audit.find_duplicate_runners(
            [build_pod_event(1, "running"), build_pod_event(1, "terminated"), build_pod_event(2, "running")]
        )
        == []
    )
    assert audit.find_duplicate_runners([build_pod_event(1, "running"), build_pod_event(2, "running")]) == ["s"]
    unlabelled = build_pod_event(1, "running")
    unlabelled["object"]["metadata"]["labels"] = {}
    changes = [build_pod_event(1, "running"), unlabelled, build_pod_event(2, "running")]
    assert audit.find_duplicate_runners(changes) == ["s"]


def build_sandbox_session(name, **status):
    return {"metadata": {"name": name}, "spec": {"sessionId": name}, **({"status": status} if status else {})}


def build_object(name, **metadata):
    return {"metadata": {"name": name, "labels": dict.fromkeys(audit.IDENTITY_LABELS, "value"), **metadata}}


def test_audit_finds_workspaces_that_are_deleted_unlinked_or_owned():
    linked_names = ["correct", "deleted", "terminating", "owned"]
    state = NamespaceState(
        sandbox_sessions=[
            *(build_sandbox_session(name, volumeClaim=name) for name in linked_names),
            build_sandbox_session("no-status"),
        ],
        pvcs=[
            *map(build_object, ["correct", "no-status", "not-rebuilt"]),
            build_object("terminating", deletionTimestamp="2027-01-01T00:00:00Z"),
            build_object("owned", ownerReferences=[{"kind": "SandboxSession"}]),
        ],
    )
    histories = [SessionHistory(name, logged_markers=[]) for name in [*linked_names, "no-status"]]
    histories += [SessionHistory("not-rebuilt", succeeded_markers=["a"]), SessionHistory("never-ran")]

    expected = ["deleted", "terminating", "owned", "no-status", "not-rebuilt"]
    assert audit.find_lost_workspaces(histories, state) == expected


def test_audit_finds_leaks_and_unlabelled_pvcs():
    state = NamespaceState(
        sandbox_sessions=[
            build_sandbox_session("sleeping", volumeClaim="linked"),
            build_sandbox_session("running", run={"workId": "work"}),
            build_sandbox_session("no-status"),
        ],
        pvcs=[build_object("linked", labels={SESSION_LABEL: "sleeping"}), build_object("unlinked")],
        pods=[build_object("pod")],
        work_secrets=[build_object("secret")],
        active_session_count=1,
    )

    assert audit.find_leaks(state) == ["Pod pod", "Secret secret", f"{PVC_KIND} unlinked", "run of running", "slot"]
    assert audit.find_unlabelled_pvcs(state) == ["linked"]
