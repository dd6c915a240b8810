"""The chart and the plain manifests: their RBAC, and install, upgrade, rollback and uninstall."""

import json
import re
import shutil

import pytest

from harness import ROOT
from harness.cluster import ENVIRONMENT_KIND, PVC_KIND
from harness.cluster_api import run_program, wait_until
from harness.cluster_chart import filter_by_kind, render_chart
from harness.cluster_install import CHART, OPERATOR, SIMULATOR_URL, deep_merge
from harness.script import bash, read, write

CRD_KIND = "CustomResourceDefinition"
ENVIRONMENT_CRD = "selfhostedenvironments.sandbox-operator.dev"


def test_built_in_roles_cover_both_resources(namespace):
    def is_allowed(user, verb, resource):
        attributes = {"namespace": namespace.name, "group": "sandbox-operator.dev", "resource": resource, "verb": verb}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        return namespace.create({**review, "spec": {"user": user, "resourceAttributes": attributes}})["status"][
            "allowed"
        ]

    def list_allowed_verbs(user, resource):
        return [verb for verb in ("list", "create", "patch", "delete") if is_allowed(user, verb, resource)]

    for role in ("view", "edit"):
        namespace.run_kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")

    wait_until(
        lambda: list_allowed_verbs("edit", "selfhostedenvironments") == ["list", "create", "patch", "delete"],
        "the edit role to be aggregated",
    )
    assert list_allowed_verbs("edit", "sandboxsessions") == ["list", "patch", "delete"]
    assert (
        list_allowed_verbs("view", "selfhostedenvironments")
        == list_allowed_verbs("view", "sandboxsessions")
        == ["list"]
    )


@pytest.mark.exclusive
def test_sessions_survive_upgrade_rollback_uninstall_and_plain_manifests(
    cluster, operator, create_environment, tmp_path
):
    env = create_environment()
    session = env.session()
    session.run_turn(write("file", "kept"), bash("variable=kept"))
    pod_uid = env.wait_pod(session)["metadata"]["uid"]

    def assert_session_unaffected():
        assert [call.text for call in session.run_turn(read("file"), bash("echo $variable"))] == ["kept", "kept"]
        assert env.wait_pod(session)["metadata"]["uid"] == pod_uid

    def assert_new_work_is_served():
        assert env.session().run_turn(bash("echo served"), timeout=120)[0].text == "served"

    def get_short_names():
        return cluster.kube.get(CRD_KIND, ENVIRONMENT_CRD)["spec"]["names"]["shortNames"]

    # Packages a later chart version, with a changed CRD, outside the checkout.
    source = shutil.copytree(CHART, tmp_path / "source")
    crd = source / "files" / "selfhostedenvironments.yaml"
    crd.write_text(crd.read_text().replace("shortNames:\n", "shortNames:\n    - upgraded\n"))
    run_program("helm", "package", str(source), "--version=99.0.0", f"--destination={tmp_path}")
    old_pod_names = operator.list_pod_names()
    operator.install(tmp_path / "sandbox-operator-99.0.0.tgz", pollsPerMinute=5000)
    assert "upgraded" in get_short_names()
    assert set(operator.list_pod_names()).isdisjoint(old_pod_names)
    assert_session_unaffected()
    assert_new_work_is_served()

    operator.run_helm("rollback", OPERATOR)
    operator.kube.wait_rolled_out(OPERATOR)
    assert "upgraded" not in get_short_names()
    assert_session_unaffected()

    operator.run_helm("uninstall", OPERATOR)
    wait_until(lambda: not operator.list_pod_names(), "the operator's Pods to be deleted")
    assert_session_unaffected()

    # Installs deploy/ as docs/install.md describes, but with the simulator as the only allowed base URL.
    deploy = shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    manifest = (deploy / "sandbox-operator.yaml").read_text()
    manifest = re.sub(r'"(sandbox-operator(-sandbox)?):[^"]+"', r'"localhost/\1:test"', manifest)
    manifest, replacement_count = re.subn(r"allowedBaseUrls: .*", f"allowedBaseUrls: [{SIMULATOR_URL}]", manifest)
    assert replacement_count == 1
    (deploy / "sandbox-operator.yaml").write_text(manifest)
    try:
        cluster.kube.run_kubectl("apply", f"--kustomize={deploy}")
        assert_new_work_is_served()
        deployed = operator.kube.get("Deployment", OPERATOR)["spec"]
        cluster.kube.run_kubectl("apply", "-f-", stdin=manifest)
        assert operator.kube.get("Deployment", OPERATOR)["spec"] == deployed
    finally:
        cluster.kube.run_kubectl("delete", f"--kustomize={deploy}", f"--selector=app.kubernetes.io/name={OPERATOR}")
    assert_session_unaffected()
    assert len(env.list_objects(PVC_KIND)) == 3


@pytest.mark.exclusive
def test_first_namespaced_install_applies_defaults_and_declared_environments(
    cluster, operator, namespace_factory, tmp_path
):
    served, other = namespace_factory.create(), namespace_factory.create()
    operator.run_helm("uninstall", OPERATOR)
    cluster.kube.run_kubectl("delete", f"--filename={ROOT / 'crds'}")
    run_program("helm", "package", str(CHART), f"--destination={tmp_path}")
    [chart] = tmp_path.glob("*.tgz")
    env = served.create_unapplied_environment()
    env.store_key()
    declared = {"name": env.name, "namespace": served.name, "spec": env.build_manifest()["spec"]}
    values = {
        "watchNamespaces": [served.name],
        "environmentDefaults": {"podTemplate": {"labels": {"cost-centre": "platform"}}, "workspace": {"size": "2Gi"}},
        "rbac": {"pluginUsers": [{"kind": "User", "name": "developer"}]},
        "replicas": 1,
    }

    operator.install(chart, environments=[declared], **values)

    for kind in ("ClusterRole", "ClusterRoleBinding"):
        assert cluster.kube.list(kind, f"app.kubernetes.io/name={OPERATOR}") == []
    unserved = other.create_environment()
    session = env.session()
    assert session.run_turn(bash("echo served"), timeout=120)[0].text == "served"
    [pvc] = env.list_objects(PVC_KIND)
    assert pvc["spec"]["resources"]["requests"]["storage"] == "2Gi"
    assert {item["metadata"]["labels"]["cost-centre"] for item in (pvc, env.wait_pod(session))} == {"platform"}
    assert unserved.get_resource()["status"]["observedGeneration"] == -1
    assert operator.kube.run_kubectl("get", "configmaps", "--as=developer", "--output=name").count(OPERATOR) == 1

    # The next upgrade adopts the environment that the first install created, so a later upgrade can delete it.
    uid = env.get_resource()["metadata"]["uid"]
    operator.install(chart, environments=[deep_merge(declared, {"spec": {"maxSessions": 3}})], **values)
    assert (env.get_resource()["metadata"]["uid"], env.get_resource()["spec"]["maxSessions"]) == (uid, 3)
    operator.install(chart, **values)
    served.wait_deleted(ENVIRONMENT_KIND, env.name)
    assert len(env.list_objects(PVC_KIND)) == 1


def declare_environment(env, **spec):
    return {"name": env.name, "namespace": env.namespace.name, "spec": env.build_manifest(**spec)["spec"]}


@pytest.mark.exclusive
def test_upgrade_adopts_the_environment_that_the_first_release_created_in_a_hook(cluster, operator, namespace):
    operator.run_helm("uninstall", OPERATOR)
    cluster.kube.run_kubectl("delete", f"--filename={ROOT / 'crds'}")
    env = namespace.create_unapplied_environment()
    env.store_key()
    operator.install_baseline(environments=[declare_environment(env)])
    metadata = env.get_resource()["metadata"]
    assert "helm.sh/hook" in metadata["annotations"]

    operator.install(environments=[declare_environment(env, maxSessions=3)])

    resource = env.get_resource()
    assert (resource["metadata"]["uid"], resource["spec"]["maxSessions"]) == (metadata["uid"], 3)


def test_rendered_environment_replaces_a_hook_without_recreating_it(namespace):
    """Applies the rendered chart's environment as Argo CD does: with `helm template` and a client-side apply."""
    env = namespace.create_unapplied_environment()

    def sync_environment(declared):
        [manifest] = filter_by_kind(render_chart(environments=[declared]), ENVIRONMENT_KIND)
        namespace.run_kubectl("apply", "-f-", stdin=json.dumps(manifest))
        return env.get_resource()

    hook = sync_environment({**declare_environment(env), "annotations": {"helm.sh/hook": "post-install,post-upgrade"}})
    synced = sync_environment(declare_environment(env, maxSessions=3))

    assert (synced["metadata"]["uid"], synced["spec"]["maxSessions"]) == (hook["metadata"]["uid"], 3)
    assert "helm.sh/hook" not in synced["metadata"]["annotations"]
