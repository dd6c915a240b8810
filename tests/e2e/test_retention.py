"""A workspace is deleted only if the API confirms that its session has ended, or if its owner requested it."""

from harness import faults
from harness.cluster import ENVIRONMENT_KIND, PVC_KIND
from harness.cluster_api import wait_until
from harness.script import bash
from harness.turns import TURN_TIMEOUT, BlockedSession, get_result_texts, run_command


def test_workspace_is_deleted_only_when_the_api_confirms_the_session_ended(operator, create_environment):
    env = create_environment(maxIdle="1s", workspace={"retention": "1s", "size": "1Gi"})
    # Each session sends its message immediately. A later message could race the stop of an idle Pod.
    turns = {(session := env.session()): session.send(bash("echo kept >file")) for _ in range(3)}
    get_result_texts([call for turn in turns.values() for call in turn.wait(TURN_TIMEOUT)])
    behind_proxy, archived, deleted = sessions = list(turns)
    retained_pvc_name, *_ = [env.wait_sleeping(session)["status"]["volumeClaim"] for session in sessions]
    env.wait_status("retainedStorage", "3Gi")
    labels = f'namespace="{env.namespace.name}",environment="{env.name}"'
    assert f"retained_storage_bytes{{{labels}}} {float(3 << 30)}" in operator.get_metrics()

    with behind_proxy.fault(faults.PROXY_404, "session") as proxy_fault:
        archived.archive()
        deleted.delete()
        wait_until(
            lambda: proxy_fault.hits and len(env.list_objects(PVC_KIND)) == 1, "the sleeping sessions to be checked"
        )

    assert [pvc["metadata"]["name"] for pvc in env.list_objects(PVC_KIND)] == [retained_pvc_name]
    assert env.find_sandbox_session(behind_proxy)["status"]["phase"] == "Sleeping"
    assert run_command(behind_proxy, "cat file") == "kept"


def test_ended_session_retains_a_used_workspace_but_not_an_unused_one(create_environment):
    env = create_environment()
    used, unused = env.session(), env.session()
    run_command(used, "touch file")
    env.wait_pod(unused)

    for session in (used, unused):
        session.terminate()

    pvc_name = env.wait_phase(used, "Ended")["status"]["volumeClaim"]
    wait_until(
        lambda: [item["metadata"]["name"] for item in env.list_objects(PVC_KIND)] == [pvc_name],
        "the unused workspace to be deleted",
    )


def test_agent_is_notified_once_that_its_files_expired(create_environment):
    env = create_environment(maxIdle="3s", workspace={"idleRetention": "1s"})
    session = env.session()
    run_command(session, "touch file")
    wait_until(lambda: not env.list_objects(PVC_KIND), "the workspace to expire")

    first, second = run_command(session, "test -e file || echo gone"), run_command(session, "echo again")

    assert first.startswith("gone") and "expired" in first
    assert second == "again"


def test_deleting_the_environment_lets_pods_finish_and_keeps_workspaces(namespace, create_environment):
    env = create_environment(maxIdle="1s")
    blocked = BlockedSession(env, "echo kept >file; echo finished")
    env.wait_pod(blocked.session)

    namespace.delete(ENVIRONMENT_KIND, env.name)

    assert blocked.confirm_and_wait() == "finished"
    env.wait_sleeping(blocked.session)
    env.apply()
    assert run_command(blocked.session, "cat file") == "kept"


def test_deleting_the_namespace_does_not_hang_and_ends_the_open_turn(namespace, create_environment):
    env = create_environment()
    blocked = BlockedSession(env)
    env.wait_pod(blocked.session)
    blocked.session.wait_stream()

    namespace.delete_namespace()

    namespace.wait_deleted("Namespace", namespace.name)
    blocked.session.confirm_call(blocked.turn.wait_call())
    [call] = blocked.turn.wait()
    # Kubernetes deletes the SandboxSession and the run's Secret in no fixed order.
    assert call.is_error and call.text.endswith(("and its Pod with it", "Secret is gone"))
    assert not blocked.session.wait_stopped().stopped_mid_turn
