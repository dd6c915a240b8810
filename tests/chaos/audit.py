"""Checks the invariants of docs/failures.md against the state after a chaos run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from harness.cluster import ENVIRONMENT_LABEL, PVC_KIND, ROLE_LABEL, SESSION_KIND, SESSION_LABEL, Environment
from harness.cluster_api import JsonObject, get_field

# The labels by which the operator recognizes a session's objects, and which it must restore.
IDENTITY_LABELS = (ENVIRONMENT_LABEL, ROLE_LABEL, SESSION_LABEL)


@dataclass
class SessionHistory:
    """The outcome of one session. Each of its calls appends a unique marker to a log file in the workspace."""

    session_id: str
    # The markers of the calls that succeeded, and of those that returned an error.
    succeeded_markers: list[str] = field(default_factory=list)
    failed_markers: list[str] = field(default_factory=list)
    # The markers that the last turn read from the log file, or None if a turn timed out.
    logged_markers: list[str] | None = None


@dataclass(frozen=True)
class NamespaceState:
    sandbox_sessions: Sequence[JsonObject]
    pvcs: Sequence[JsonObject]
    pods: Sequence[JsonObject] = ()
    work_secrets: Sequence[JsonObject] = ()
    active_session_count: int = 0


def read_namespace_state(environment: Environment) -> NamespaceState:
    """Lists without a label selector, which would hide a leaked object whose labels were removed."""
    namespace = environment.namespace
    return NamespaceState(
        sandbox_sessions=namespace.list(SESSION_KIND),
        pvcs=namespace.list(PVC_KIND),
        pods=namespace.list("Pod"),
        work_secrets=namespace.list("Secret", fields=f"metadata.name!={environment.name}"),
        active_session_count=environment.get_resource()["status"]["sessions"]["active"],
    )


def find_stranded_sessions(histories: Sequence[SessionHistory], unstopped_work_ids: Iterable[str]) -> list[str]:
    return sorted(
        {history.session_id for history in histories if history.logged_markers is None}.union(unstopped_work_ids)
    )


def find_repeated_calls(histories: Sequence[SessionHistory]) -> list[str]:
    counts = Counter(marker for history in histories for marker in history.logged_markers or [])
    return [marker for marker, count in counts.items() if count > 1]


def find_lost_writes(histories: Sequence[SessionHistory]) -> list[str]:
    return [
        marker
        for history in histories
        if history.logged_markers is not None
        for marker in history.succeeded_markers
        if marker not in history.logged_markers
    ]


def find_duplicate_runners(pod_changes: Sequence[JsonObject]) -> list[str]:
    """Returns the sessions that had a running runner in two Pods at the same time."""
    sessions_by_pod_uid: dict[str, str] = {}
    duplicates = set()
    for change in pod_changes:
        pod = change["object"]
        uid = pod["metadata"]["uid"]
        states = [
            status["state"] for status in get_field(pod, "status.containerStatuses") or [] if status["name"] == "runner"
        ]
        # A Pod whose label was removed still belongs to its session.
        previous_session = sessions_by_pod_uid.pop(uid, None)
        session = pod["metadata"]["labels"].get(SESSION_LABEL, previous_session)
        if session and change["type"] != "DELETED" and any("running" in state for state in states):
            if session in sessions_by_pod_uid.values():
                duplicates.add(session)
            sessions_by_pod_uid[uid] = session
    return sorted(duplicates)


def find_lost_workspaces(histories: Sequence[SessionHistory], state: NamespaceState) -> list[str]:
    """Returns the sessions that ran a call and have no PVC, or one that a cascading deletion could reach."""
    pvc_names = {item["spec"]["sessionId"]: get_field(item, "status.volumeClaim") for item in state.sandbox_sessions}
    retained_pvc_names = {
        pvc["metadata"]["name"]
        for pvc in state.pvcs
        if "deletionTimestamp" not in pvc["metadata"] and not pvc["metadata"].get("ownerReferences")
    }
    return [
        history.session_id
        for history in histories
        if (history.succeeded_markers or history.logged_markers is not None)
        and pvc_names.get(history.session_id) not in retained_pvc_names
    ]


def find_unlabelled_pvcs(state: NamespaceState) -> list[str]:
    return [
        pvc["metadata"]["name"]
        for pvc in state.pvcs
        if not all(label in pvc["metadata"].get("labels", {}) for label in IDENTITY_LABELS)
    ]


def find_leaks(state: NamespaceState) -> list[str]:
    """Returns the objects, runs and slots that remain although all sessions sleep and the warm pool is empty."""
    pvc_names = {get_field(item, "status.volumeClaim") for item in state.sandbox_sessions}
    leaked_items = {
        "Pod": state.pods,
        "Secret": state.work_secrets,
        PVC_KIND: [pvc for pvc in state.pvcs if pvc["metadata"]["name"] not in pvc_names],
        "run of": [item for item in state.sandbox_sessions if get_field(item, "status.run")],
    }
    leaks = [f"{prefix} {item['metadata']['name']}" for prefix, items in leaked_items.items() for item in items]
    return leaks + ["slot"] * state.active_session_count
