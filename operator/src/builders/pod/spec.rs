//! Assembles the Pod from its containers, its volumes and the Pod-level settings.

use std::net::SocketAddr;

use k8s_openapi::{
    api::core::v1::{LocalObjectReference, Pod, PodSecurityContext, PodSpec, SeccompProfile},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use runner_protocol::ValidationError;

use super::{
    containers::{
        RUNNER_CONTAINER, SANDBOX_CONTAINER, build_hooks_container, build_runner_container, build_sandbox_container,
        build_seed_container, build_sidecar,
    },
    resources::get_sandbox_limits,
    variables::validate_variables,
    volumes::{build_volume_annotations, build_volumes},
};
use crate::{
    builders::metadata::to_string_map,
    config::Config,
    crd::{EnvironmentSpec, PodTemplate, annotation},
};

/// A service mesh's proxy would let traffic bypass the NetworkPolicy, and would give the agent a workload identity.
pub const MESH_OPT_OUT_LABELS: [(&str, &str); 3] = [
    ("sidecar.istio.io/inject", "false"),
    ("istio.io/dataplane-mode", "none"),
    ("kuma.io/sidecar-injection", "disabled"),
];
const DEFAULT_ANNOTATIONS: [(&str, &str); 5] = [
    // These two service meshes read an annotation and not a label.
    ("linkerd.io/inject", "disabled"),
    ("consul.hashicorp.com/connect-inject", "false"),
    // The runner does not need the service account's cloud role.
    ("eks.amazonaws.com/skip-containers", RUNNER_CONTAINER),
    ("azure.workload.identity/skip-containers", RUNNER_CONTAINER),
    ("kubectl.kubernetes.io/default-container", SANDBOX_CONTAINER),
];

const NON_ROOT_USER_ID: i64 = 1000;
/// The runner's final memory sync and its final flush may take 30 s each.
pub(super) const BASE_GRACE_PERIOD_SECONDS: i64 = 75;

/// Builds the Pod without its name, its owner, and the names of its Secret and PVC.
///
/// The path in an error is relative to `spec`.
pub fn build_unnamed_pod(
    spec: &EnvironmentSpec,
    config: &Config,
    canary: Option<SocketAddr>,
) -> Result<Pod, ValidationError> {
    spec.validate()?;
    let template = spec.pod_template.clone().unwrap_or_default();
    validate_template_variables(&template).map_err(|error| error.nested_in("podTemplate"))?;

    // The kubelet starts containers in this order. The runner is first, because the others wait for its binary.
    let mut containers = vec![
        build_runner_container(spec, &template, config, canary)?,
        build_sandbox_container(spec, &template, config)?,
    ];
    if let Some(hooks) = &spec.hooks {
        containers.push(build_hooks_container(hooks, config).map_err(|error| error.nested_in("hooks"))?);
    }
    let seed_container = build_seed_container(spec, &template, config)?;
    let volumes = build_volumes(spec, &template, config, &containers, &get_sandbox_limits(&template, &spec.workspace)?);

    let mut labels = to_string_map(MESH_OPT_OUT_LABELS);
    labels.extend(template.labels.clone().into_iter().flatten());
    let mut annotations = to_string_map(DEFAULT_ANNOTATIONS);
    annotations.extend(build_volume_annotations(spec, &template));
    annotations.extend(template.annotations.clone().into_iter().flatten());
    if let Some(pem) = &config.extra_ca_pem {
        // In an annotation, the certificates need no ConfigMap in each namespace.
        annotations.insert(annotation::EXTRA_CAS.into(), pem.clone());
    }

    let security_context = build_pod_security_context(&template);
    let operator_pull_secrets =
        config.image_pull_secrets.iter().map(|name| LocalObjectReference { name: name.clone() });
    Ok(Pod {
        metadata: ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..Default::default() },
        spec: Some(PodSpec {
            containers,
            init_containers: Some(
                seed_container.into_iter().chain(template.sidecars.into_iter().flatten().map(build_sidecar)).collect(),
            ),
            volumes: Some(volumes),
            restart_policy: Some("OnFailure".into()),
            termination_grace_period_seconds: Some(get_grace_period_seconds(spec)),
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            security_context: Some(security_context),
            dns_policy: template.dns_policy.map(|policy| policy.as_str().into()),
            dns_config: template.dns_config,
            host_users: template.host_users,
            node_selector: template.node_selector,
            affinity: template.affinity,
            tolerations: template.tolerations,
            topology_spread_constraints: template.topology_spread_constraints,
            priority_class_name: template.priority_class_name,
            runtime_class_name: template.runtime_class_name,
            service_account_name: template.service_account_name,
            image_pull_secrets: Some(
                operator_pull_secrets.chain(template.image_pull_secrets.into_iter().flatten()).collect(),
            ),
            ..Default::default()
        }),
        status: None,
    })
}

fn validate_template_variables(template: &PodTemplate) -> Result<(), ValidationError> {
    validate_variables(template.env.as_deref())?;
    template.sidecars.iter().flatten().enumerate().try_for_each(|(index, sidecar)| {
        validate_variables(sidecar.env.as_deref()).map_err(|error| error.nested_in(&format!("sidecars[{index}]")))
    })
}

fn build_pod_security_context(template: &PodTemplate) -> PodSecurityContext {
    let user_id = if template.runs_as_root() { 0 } else { NON_ROOT_USER_ID };
    let user_id = (!template.runs_as_platform_user()).then_some(user_id);
    PodSecurityContext {
        run_as_non_root: Some(!template.runs_as_root()),
        run_as_user: user_id,
        run_as_group: user_id,
        fs_group: user_id,
        // With the default policy, the kubelet would change the modes of the agent's files at every resume.
        fs_group_change_policy: Some("OnRootMismatch".into()),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
        ..Default::default()
    }
}

/// The `afterRun` hook also runs when the Pod is deleted, so the grace period includes its timeout.
fn get_grace_period_seconds(spec: &EnvironmentSpec) -> i64 {
    let after_run = spec.hooks.as_ref().and_then(|hooks| hooks.after_run.as_ref());
    BASE_GRACE_PERIOD_SECONDS.saturating_add_unsigned(after_run.map_or(0, |hook| hook.timeout().get().as_secs()))
}
