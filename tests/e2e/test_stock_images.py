"""Unmodified images work under the `restricted` standard. The images are defined in tests/cluster/stock-images/."""

from dataclasses import dataclass

import pytest

from harness.cluster_api import get_field
from harness.cluster_install import RESTRICTED_CONTAINER, SANDBOX_IMAGE, get_stock_image
from harness.cluster_servers import start_package_mirror
from harness.script import bash, read, write
from harness.turns import TURN_TIMEOUT, get_result_texts, run_command

# Go compiles its standard library at the first build, on a node that other tests share.
BUILD_TIMEOUT = 400.0
SEED_CONTAINER = "sandbox-seed"


@dataclass(frozen=True)
class Project:
    files: dict[str, str]
    # Downloads the package `greeting`, and builds a program `greet` that it puts on the PATH.
    install_command: str
    test_command: str
    # Deletes the build's output, and builds again from the package cache.
    rebuild_command: str


PROJECTS = {
    "python": Project(
        {
            "test_app.py": "import unittest, greeting\n"
            "class Test(unittest.TestCase):\n    def test_text(self): self.assertEqual(greeting.TEXT, 'hello')\n"
        },
        "pip install greeting && python -m compileall .",
        "python -m unittest",
        "rm -r __pycache__ && pip install greeting && python -m compileall .",
    ),
    "node": Project(
        {
            "package.json": '{"name": "app", "version": "1.0.0", "scripts": {"test": "node --test"}}',
            "app.test.js": "require('node:test')('text', () =>"
            " require('assert').equal(require('greeting').text, 'hello'));",
        },
        "npm install greeting && npm install --global greeting",
        "npm test",
        "rm -r node_modules && npm ci",
    ),
    "rust": Project(
        {
            "Cargo.toml": '[package]\nname = "greet"\nversion = "1.0.0"\nedition = "2021"\n'
            '[dependencies]\ngreeting = { version = "1", registry = "mirror" }\n',
            "src/main.rs": 'fn main() { println!("{}", greeting::TEXT); }\n'
            '#[test]\nfn text() { assert_eq!(greeting::TEXT, "hello"); }\n',
        },
        "cargo image-alias && cargo fetch && cargo install --debug --locked --path .",
        "cargo test",
        "rm -r target && cargo build",
    ),
    "go": Project(
        {
            "go.mod": "module example.com/greet\n\ngo 1.21\n",
            "main.go": 'package main\nimport "example.com/greeting"\nfunc main() { println(greeting.Text) }\n',
            "main_test.go": 'package main\nimport ("testing"; "example.com/greeting")\n'
            'func TestText(t *testing.T) { if greeting.Text != "hello" { t.Fail() } }\n',
        },
        "go get example.com/greeting@v1.0.0 && go install .",
        "go test -vet=off -count=1 .",
        "rm ~/go/bin/greet && go install .",
    ),
    "conda": Project(
        {"test.sh": 'test "$(greet)" = hello\n'},
        "conda create --yes --name app --override-channels --channel $CONDA_MIRROR greeting && conda activate app",
        "sh test.sh",
        "conda create --yes --offline --name copy --override-channels --channel $CONDA_MIRROR greeting"
        " && conda activate copy",
    ),
}


def build_variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def build_mirror_variables(url):
    return build_variables(
        PIP_INDEX_URL=f"{url}/pypi/",
        PIP_TRUSTED_HOST=url.removeprefix("http://"),
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        NPM_CONFIG_REGISTRY=f"{url}/npm/",
        NPM_CONFIG_AUDIT="false",
        NPM_CONFIG_UPDATE_NOTIFIER="false",
        CARGO_REGISTRIES_MIRROR_INDEX=f"sparse+{url}/cargo/",
        GOPROXY=f"{url}/go",
        GOSUMDB="off",
        CONDA_MIRROR=f"{url}/conda",
        CONDA_NUMBER_CHANNEL_NOTICES="0",
    )


def list_init_container_names(pod):
    return [container["name"] for container in get_field(pod, "spec.initContainers") or []]


@pytest.mark.parametrize("name", PROJECTS)
def test_session_installs_builds_tests_and_commits_and_rebuilds_without_the_mirror(namespace, create_environment, name):
    project, mirror = PROJECTS[name], start_package_mirror(namespace)
    env = create_environment(
        image=get_stock_image(name),
        maxIdle="1s",
        network=mirror.build_network_spec(),
        podTemplate={"env": build_mirror_variables(mirror.url)},
    )
    session = env.session()
    commit_command = "git init --quiet && git add --all && git commit --quiet --message first"

    first_calls = session.run_turn(
        *(write(f"app/{path}", content) for path, content in project.files.items()),
        bash(f"cd app && {project.install_command}"),
        bash(project.test_command),
        bash(commit_command),
        bash("greet"),
        timeout=BUILD_TIMEOUT,
    )
    assert get_result_texts(first_calls)[-2:] == ["(no output)", "hello"]
    env.wait_sleeping(session)
    namespace.delete("Pod", mirror.name)
    namespace.wait_deleted("Pod", mirror.name)

    with namespace.watch("Pod") as changes:
        resumed_calls = session.run_turn(
            bash(project.rebuild_command),
            bash(project.test_command),
            bash("greet && git log --format='%an <%ae> %s'"),
            timeout=BUILD_TIMEOUT,
        )

    assert get_result_texts(resumed_calls)[-1].splitlines() == ["hello", "Agent <agent@sandbox.invalid> first"]
    assert changes and not any(list_init_container_names(change["object"]) for change in changes)


@pytest.mark.parametrize(("name", "group", "other_user"), [("python", "agent", "nobody"), ("node", "node", "node")])
def test_user_has_a_name_and_ssh_uses_its_home_directory(create_environment, name, group, other_user):
    session = create_environment(image=get_stock_image(name)).session()

    calls = session.run_turn(
        bash(f"whoami; id --group --name; getent passwd {other_user} | cut -d: -f1; test ! -w /etc/passwd"),
        bash("echo | ssh-keygen -q -t ed25519 -N '' >/dev/null; ls ~/.ssh"),
        # With -G, ssh only prints its configuration.
        bash("printf 'Host build\\n  Port 2222\\n' >~/.ssh/config; ssh -G -T build | grep '^port '"),
        timeout=TURN_TIMEOUT,
    )

    names, key_files, port = get_result_texts(calls)
    assert names.split() == ["agent", group, other_user]
    assert key_files.split() == ["id_ed25519", "id_ed25519.pub"]
    assert port == "port 2222"


def test_workspace_starts_once_with_the_files_of_the_image(create_environment):
    env = create_environment(image=get_stock_image("workstation"), maxIdle="1s", warmPool={"size": 1})
    env.wait_status("warmPods", 1)
    session = env.session()

    command = "ls project; cat project/notes.txt; echo agent >project/notes.txt; rm ~/large; echo ${HOSTNAME%%-*}"
    assert run_command(session, command).split() == ["notes.txt", "image", "warm"]
    env.wait_sleeping(session)
    # The next Pod has another template, so it runs the seed container again.
    env.patch(maxIdle="1h")
    env.wait_ready()

    assert run_command(session, "cat project/notes.txt; ls ~").split() == ["agent", "tools"]
    assert list_init_container_names(env.wait_pod(session)) == [SEED_CONTAINER]


def test_workspace_that_was_never_seeded_keeps_its_files_under_another_image(create_environment):
    """The default image leaves the volume with the directories of format 1 only."""
    env = create_environment(maxIdle="1s")
    session = env.session()
    run_command(session, "echo kept >file; echo kept >~/file")
    env.wait_sleeping(session)

    env.patch(image=get_stock_image("workstation"))
    env.wait_ready()

    output = run_command(session, "ls -A; ls -A ~; cat file ~/file; whoami; image-tool")
    assert output.split() == ["file", "file", "kept", "kept", "agent", "image-tool"]


def test_volume_that_lost_its_passwd_file_is_seeded_again(namespace, create_environment):
    env = create_environment(image=get_stock_image("python"), maxIdle="1s")
    session = env.session()
    run_command(session, "echo kept >file")
    pvc_name = env.wait_sleeping(session)["status"]["volumeClaim"]
    container = {
        "name": "restore",
        "image": SANDBOX_IMAGE,
        "command": ["rm", "-r", "/volume/seed"],
        "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
        "securityContext": RESTRICTED_CONTAINER,
    }
    volumes = [{"name": "volume", "persistentVolumeClaim": {"claimName": pvc_name}}]
    spec = {"containers": [container], "restartPolicy": "Never", "volumes": volumes}
    namespace.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "restore"}, "spec": spec})
    namespace.wait_object("Pod", "restore", lambda pod: pod["status"]["phase"] == "Succeeded")

    assert run_command(session, "cat file; whoami").split() == ["kept", "agent"]


def test_image_that_does_not_fit_the_workspace_is_reported_and_can_start_empty(create_environment, sized_storage_class):
    workspace = {"storageClassName": sized_storage_class, "size": "16Mi"}
    env = create_environment(image=get_stock_image("workstation"), workspace=workspace)
    turn = env.session().send(bash("ls -A ~; whoami"))

    message = env.wait_condition("Ready", False, "ContainerCannotStart")["message"]
    assert "No space left on device" in message and "spec.workspace.size" in message

    env.patch(workspace={"copyFromImage": False})
    assert get_result_texts(turn.wait(TURN_TIMEOUT)) == ["agent"]


def test_profile_scripts_apply_but_override_neither_the_image_path_nor_the_user_variables(create_environment):
    template = {"env": build_variables(SDK_MODE="user")}
    session = create_environment(image=get_stock_image("workstation"), podTemplate=template).session()

    output = run_command(session, "sdk-tool; home-tool; image-tool; switch_version 2; printenv SDK_MODE SDK_REGION")

    assert output.splitlines() == ["sdk-tool", "home-tool", "image-tool", "version 2", "user", "profile"]


def test_temporary_directories_and_shared_memory_work(create_environment):
    session = create_environment(image=get_stock_image("workstation")).session()

    calls = session.run_turn(
        bash("rm -rf /tmp/*; ruby -rtmpdir -e 'Dir.mktmpdir { |path| puts File.dirname(path) }' && test -k $TMPDIR"),
        bash("head --bytes 200M /dev/zero >/dev/shm/large && df --block-size M --output=size /dev/shm | tail -1"),
        timeout=TURN_TIMEOUT,
    )

    assert get_result_texts(calls) == ["/var/tmp/agent", "1024M"]


def test_cpu_counts_follow_the_limit_unless_the_user_sets_them(create_environment):
    template = {"resources": {"limits": {"cpu": "800m"}}, "env": build_variables(GOMAXPROCS="7")}
    session = create_environment(podTemplate=template).session()

    output = run_command(session, "nproc; python -c 'import os; print(os.cpu_count())'; echo $GOMAXPROCS")

    assert output.split() == ["1", "1", "7"]


def test_default_image_has_the_common_tools_and_needs_no_seed_container(create_environment):
    env = create_environment()
    session = env.session()

    calls = session.run_turn(
        write("hello.c", '#include <stdio.h>\nint main(void) { puts("hello"); }\n'),
        bash(
            "make --silent hello && ./hello && rg --count puts hello.c && node -p process.versions.node | cut -d. -f1"
        ),
        bash("uv venv --quiet --offline && .venv/bin/python -c 'print(1)' && npm prefix --global && ssh -V"),
        bash("git init --quiet && git add hello.c && git commit --quiet --message first && git log --format=%an"),
        bash(
            "git config user.name Ada && git commit --quiet --allow-empty --message second && git log -1 --format=%an"
        ),
        timeout=TURN_TIMEOUT,
    )

    _, compiled, tools, default_author, configured_author = get_result_texts(calls)
    assert compiled.split() == ["hello", "1", "26"]
    assert tools.startswith("1\n/home/agent/.local\nOpenSSH")
    assert (default_author, configured_author) == ("Agent", "Ada")
    assert list_init_container_names(env.wait_pod(session)) == []


def test_data_image_example_converts_a_spreadsheet_to_a_chart(create_environment):
    session = create_environment(image=get_stock_image("data")).session()
    program = (
        "import pandas; pandas.DataFrame({'sales': [1, 3, 2]}).to_excel('sales.xlsx');"
        " pandas.read_excel('sales.xlsx').plot().figure.savefig('/tmp/chart.png')"
    )

    calls = session.run_turn(bash(f'python -c "{program}"'), read("/tmp/chart.png"), timeout=BUILD_TIMEOUT)

    assert not any(call.is_error for call in calls), calls[0].text
    assert [block["type"] for block in calls[1].content] == ["image"]
