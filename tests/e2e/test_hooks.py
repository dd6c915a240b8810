"""Hooks populate a workspace and export results, using credentials that the agent cannot read."""

import json

from harness.cluster import SESSION_KIND
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import PLAIN_IMAGE
from harness.cluster_servers import SERVERS_IMAGE, load_example_hooks, start_server, start_web_server
from harness.script import bash
from harness.turns import remove_shell_note

COUNT_FILES_WITH_SECRET = (
    "grep -rlasE 'dummy-[s]ecret' /proc/[0-9]*/environ /proc/[0-9]*/root/run /etc /sandbox /dev/shm /tmp ~ . | wc -l"
)


def build_shell_hook(script, **fields):
    return {"command": ["sh", "-ec", script], **fields}


def test_setup_runs_once_and_after_run_finishes_before_each_stop(namespace, create_environment):
    namespace.apply_secret("hooks", {"TOKEN": "dummy-secret"})
    hooks = {
        "image": PLAIN_IMAGE,
        "envFrom": [{"secretRef": {"name": "hooks"}}],
        "volumeMounts": [{"name": "hooks", "mountPath": "/run/token"}],
        "setup": build_shell_hook(
            'cat >/workspace/session.json; echo "setup $(wc -c </run/token/TOKEN) $PWD" >>/workspace/log'
        ),
        "afterRun": build_shell_hook(
            'sleep 1; echo "after ${#TOKEN} $SESSION_ID" >>/workspace/log; date +%s.%N >/workspace/end'
        ),
    }
    volumes = [{"name": "hooks", "secret": {"secretName": "hooks"}}]
    env = create_environment(maxIdle="1s", hooks=hooks, podTemplate={"volumes": volumes}, warmPool={"size": 1})
    wait_until(lambda: get_field(env.get_resource(), "status.warmPods"), "a warm Pod")
    metadata = {"task": "$(touch /workspace/injected) `id` \"'\n"}
    session = env.session(metadata=metadata)

    hook_input, match_count, sockets = session.run_turn(
        bash("cat session.json"), bash(COUNT_FILES_WITH_SECRET), bash("ls -d /run/sandbox-*")
    )
    assert "lastExit" not in env.wait_sleeping(session)["status"]
    log, end, files = session.run_turn(bash("cat log"), bash("cat end"), bash("ls"))

    assert (json.loads(hook_input.text)["id"], json.loads(hook_input.text)["metadata"]) == (session.id, metadata)
    assert (match_count.text, sockets.text) == ("0", "/run/sandbox-tools")
    assert remove_shell_note(log.text).splitlines() == ["setup 12 /tmp", f"after 12 {session.id}"]
    assert float(end.text) < session.get_work_item().runs[0].stopped_at
    assert "injected" not in files.text


def test_failed_hook_emits_an_event_and_hides_its_output_from_the_agent(namespace, create_environment):
    failing = create_environment(
        maxIdle="1s", hooks={"setup": build_shell_hook("echo private output >&2; exit 3")}
    ).session()
    slow = create_environment(maxIdle="1s", hooks={"afterRun": build_shell_hook("sleep 600", timeout="1s")}).session()
    turns = [session.send(bash("echo ran")) for session in (failing, slow)]

    [failed_call], [served_call] = (turn.wait(timeout=120) for turn in turns)

    assert failed_call.is_error and "setup hook" in failed_call.text and "private output" not in failed_call.text
    assert served_call.text == "ran"
    assert "private output" in namespace.wait_event("SetupHookFailed")
    assert "timed out" in namespace.wait_event("AfterRunHookFailed")
    assert failing.wait_stopped() and slow.wait_stopped()


def test_invalid_hooks_image_is_reported_with_the_container_name(namespace, create_environment):
    env = create_environment(hooks={"image": "localhost/NotValid", "setup": build_shell_hook("true")})
    name = env.wait_phase(env.session(), "Starting")["metadata"]["name"]

    sandbox_session = namespace.wait_object(
        SESSION_KIND, name, lambda sandbox_session: get_field(sandbox_session, "status.reason") == "ImagePullFailed"
    )

    assert "container hooks" in sandbox_session["status"]["message"]


def test_git_example_clones_the_repository_without_exposing_the_token(namespace, create_environment):
    web = start_web_server(namespace, GIT_TOKEN="dummy-secret")
    namespace.apply_secret("git-token", {"token": "dummy-secret\r\n"})
    env = create_environment(
        hooks=load_example_hooks("hook-git-clone", namespace, GIT_SERVER=web.url), network=web.build_network_spec()
    )
    with_repository = env.session(metadata={"repository": "team/project", "branch": "next"}).send(
        bash("cat repo/README; git -C repo status --short; ls -A | grep -c clone"),
        bash(COUNT_FILES_WITH_SECRET),
        bash("GIT_TERMINAL_PROMPT=0 git -C repo fetch"),
    )
    without_repository = env.session().send(bash("test -e repo || echo none"))
    # This URL would name another host, although that host is also this test's server.
    malformed = env.session(metadata={"repository": f"@{web.url.removeprefix('http://')}/team/project"}).send(
        bash("ls")
    )

    cloned, match_count, fetched = with_repository.wait(timeout=120)

    assert (cloned.text.split()[:2], match_count.text) == (["next", "0"], "0")
    assert fetched.is_error and "Username" in fetched.text
    assert without_repository.wait(timeout=120)[0].text == "none"
    assert malformed.wait(timeout=120)[0].is_error
    assert "must look like owner/name" in namespace.wait_event("SetupHookFailed")


def test_s3_example_uploads_files_without_following_symlinks(namespace, create_environment):
    command = "mkdir -p /tmp/s3/bucket && exec rclone serve s3 --addr :9000 --auth-key dummy-id,dummy-secret /tmp/s3"
    storage = start_server(namespace, "s3", SERVERS_IMAGE, ["sh", "-c", command], 9000, {})
    keys = {"AWS_ACCESS_KEY_ID": "dummy-id\n", "AWS_SECRET_ACCESS_KEY": "dummy-secret\n"}
    namespace.apply_secret("s3", keys)
    hooks = load_example_hooks("hook-s3-upload", namespace, BUCKET_URL=f"{storage.url}/bucket")
    env = create_environment(maxIdle="1s", hooks=hooks, network=storage.build_network_spec())
    session, linked = env.session(), env.session()
    unusual_name = "a b+é?#[1]$(x)%41.txt"
    create_outputs = f"echo one >report.md && echo two >'deep/{unusual_name}' && touch empty"
    turns = [
        session.send(
            bash(f"mkdir -p outputs/deep && cd outputs && {create_outputs}"),
            bash("ln -s /proc/self/environ link && ln -s /proc/self directory && mkfifo pipe && echo no >../other"),
            bash("echo 'raise SystemExit' >../subprocess.py"),
            bash(COUNT_FILES_WITH_SECRET),
        ),
        linked.send(bash("ln -s /proc/self outputs")),
    ]
    calls = [call for turn in turns for call in turn.wait(timeout=120)]
    for finished_session in (session, linked):
        env.wait_sleeping(finished_session)

    stored = namespace.run_kubectl("exec", "s3", "--", "find", "/tmp/s3/bucket", "-type", "f", "-printf", r"%P=%s\n")

    assert [call.text for call in calls if call.is_error] == []
    assert calls[3].text == "0"
    assert sorted(stored.splitlines()) == [
        f"{session.id}/{entry}" for entry in (f"deep/{unusual_name}=4", "empty=0", "report.md=4")
    ]
    assert namespace.list("Event", fields="reason=AfterRunHookFailed") == []

    namespace.apply_secret("s3", {**keys, "AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    session.run_turn(bash("true"))
    message = namespace.wait_event("AfterRunHookFailed")
    assert "3 not uploaded" in message and "wrong-secret" not in message
