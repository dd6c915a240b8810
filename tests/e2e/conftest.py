"""Fixtures of the end-to-end suite. Tests run concurrently under one operator, each in its own namespace."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import find_binary
from harness.client import API_KEY
from harness.cluster import Cluster
from harness.cluster_install import acquire_lock

SUITE_DIRECTORY = Path(__file__).parent


def pytest_configure(config):
    config.addinivalue_line("markers", "exclusive: disturbs the operator, the simulator or the node, so it runs alone")


def is_exclusive(item):
    return item.get_closest_marker("exclusive") is not None


def pytest_collection_modifyitems(items):
    items.sort(key=is_exclusive)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Holds a readers-writer lock during the test. Waiting for it does not count toward the test's duration."""
    with ExitStack() as locks:
        if SUITE_DIRECTORY in item.path.parents:
            # A waiter holds the queue lock, so that shared tests cannot starve an exclusive one.
            with acquire_lock("test-queue"):
                locks.enter_context(acquire_lock("test-run", shared=not is_exclusive(item)))
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and report.failed and "namespace_factory" in item.funcargs:
        for namespace in item.funcargs["namespace_factory"].created:
            report.sections.append((f"namespace {namespace.name}", namespace.collect_diagnostics()))
    return report


@pytest.fixture(scope="session")
def installed_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(installed_cluster, request):
    """The cluster with the chart's default test installation, which is restored if an earlier test changed it."""
    installed_cluster.install()
    if is_exclusive(request.node):
        installed_cluster.operator.mark_changed()
        yield installed_cluster
        return
    restart_count = installed_cluster.operator.count_restarts()
    yield installed_cluster
    # Failover to the standby replica would hide a crash from the test's own assertions.
    assert installed_cluster.operator.count_restarts() == restart_count, "the operator crashed or hung during this test"


@pytest.fixture
def operator(cluster):
    return cluster.operator


@pytest.fixture
def sim(cluster):
    """Overrides the local simulator with the one in the cluster."""
    return cluster.simulator


@pytest.fixture
def sized_storage_class(cluster):
    """The name of a StorageClass whose volumes have the requested size, and one inode per 16 KiB."""
    if cluster.backend != "local":
        pytest.skip(f"NOT RUN: the {cluster.backend} backend does not limit the size of a volume; the local one does")
    return "sized"


@pytest.fixture
def local_network(cluster):
    """For a test that configures the local backend's CNI or its NetworkPolicy enforcer."""
    if cluster.backend != "local":
        pytest.skip(f"NOT RUN: the network of the {cluster.backend} backend has no fault injection; the local one has")


class NamespaceFactory:
    def __init__(self, cluster, prefix):
        self.created = []
        self._cluster = cluster
        self._prefix = prefix

    def create(self):
        self.created.append(self._cluster.create_unique_namespace(self._prefix))
        return self.created[-1]


@pytest.fixture
def namespace_factory(cluster, request):
    """Creates temporary namespaces, for a test that needs more than one."""
    namespace_factory = NamespaceFactory(cluster, request.node.originalname.removeprefix("test_"))
    yield namespace_factory
    for namespace in namespace_factory.created:
        namespace.delete_namespace()


@pytest.fixture
def namespace(namespace_factory):
    return namespace_factory.create()


@pytest.fixture
def create_environment(namespace):
    """`create_environment(**spec)` creates a simulator environment that is served in the test's namespace."""
    return namespace.create_environment


@pytest.fixture
def run_plugin(namespace, sim, tmp_path_factory):
    """Runs the plugin in the test's namespace, asserts its exit code, and returns the completed process."""
    directory = tmp_path_factory.mktemp("bin")
    (directory / "kubectl-sandbox").symlink_to(find_binary("sandbox-operator"))
    variables = {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "ANTHROPIC_BASE_URL": sim.url,
        "ANTHROPIC_API_KEY": API_KEY,
    }

    def run_with_arguments(*arguments, exit_code=0):
        command = ["kubectl", "sandbox", *map(str, arguments), "-n", namespace.name]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 400}
        completed = subprocess.run(command, env=os.environ | variables, check=False, **options)
        assert completed.returncode == exit_code, completed.stdout + completed.stderr
        return completed

    return run_with_arguments
