//! The checks that submit a session's PVC and Pod to the API server as dry runs.

use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use runner_protocol::ValidationError;

use super::{
    finding::Finding,
    platform_checks::{check_admitted_pod, find_admission_fix},
};
use crate::{
    builders::{Owner, Template},
    cli::connection::Connection,
    crd::Reason,
    error::{ErrorKind, Request, Verb},
    preflight::check_storage_class,
};

const STORAGE_CHECK: &str = "storage";
const ADMISSION_CHECK: &str = "admission";
const QUOTA_CHECK: &str = "quota";
const OBJECT_NAME: &str = "sandbox-doctor";

/// The result of one dry run. Quotas are the last step of admission, so an object that a ResourceQuota rejects has
/// passed every other step.
struct DryRun {
    finding: Finding,
    /// The API server's message, if a ResourceQuota rejected the object.
    quota_error: Option<String>,
    /// The problems of an object that was admitted with changes.
    mutation_findings: Vec<Finding>,
}

impl From<Finding> for DryRun {
    fn from(finding: Finding) -> Self {
        Self { finding, quota_error: None, mutation_findings: Vec::new() }
    }
}

pub async fn check_dry_runs(connection: &Connection, template: &Template, owner: Owner<'_>) -> Vec<Finding> {
    let pvc = dry_run_pvc(connection, template, owner).await;
    let pod = dry_run_pod(connection, template, owner).await;
    let quota_finding = match pod.quota_error.or(pvc.quota_error) {
        Some(message) => {
            let fix = "raise the ResourceQuota, request less in spec.podTemplate.resources, or `kubectl sandbox purge`";
            Finding::failed(QUOTA_CHECK, message, fix)
        }
        None if pvc.finding.is_ok() && pod.finding.is_ok() => {
            Finding::ok(QUOTA_CHECK, "there is capacity for one more session")
        }
        None => Finding::unknown(QUOTA_CHECK, "a dry run was rejected before quotas were evaluated"),
    };
    [pvc.finding, pod.finding, quota_finding].into_iter().chain(pod.mutation_findings).collect()
}

/// The findings of these checks for a spec from which no Pod can be built.
pub fn report_invalid_spec(error: &ValidationError) -> [Finding; 3] {
    let detail = "no dry run was made, because the spec is invalid";
    let fix = format!("correct {}, in the resource or in the chart's environmentDefaults", error.field);
    [
        Finding::unknown(STORAGE_CHECK, detail),
        Finding::failed(ADMISSION_CHECK, error.to_string(), fix),
        Finding::unknown(QUOTA_CHECK, detail),
    ]
}

async fn dry_run_pvc(connection: &Connection, template: &Template, owner: Owner<'_>) -> DryRun {
    if !template.is_persistent() {
        return Finding::ok(STORAGE_CHECK, "workspaces are ephemeral").into();
    }
    match check_storage_class(&connection.kube, &connection.namespace, &template.build_pvc(owner, OBJECT_NAME)).await {
        Ok(class) => Finding::ok(STORAGE_CHECK, format!("workspaces get StorageClass {class}")).into(),
        Err(error) if error.reason == Reason::QuotaExceeded => DryRun {
            finding: Finding::ok(STORAGE_CHECK, "a session's PVC is admitted, except by the quota"),
            quota_error: Some(error.message),
            mutation_findings: Vec::new(),
        },
        Err(error) => {
            Finding::failed(STORAGE_CHECK, error.message, "change spec.workspace; see `kubectl get storageclass`")
                .into()
        }
    }
}

async fn dry_run_pod(connection: &Connection, template: &Template, owner: Owner<'_>) -> DryRun {
    let (pod, params) =
        (template.build_trial_pod(owner, OBJECT_NAME), PostParams { dry_run: true, field_manager: None });
    let request = Request::new::<Pod>(Verb::DryRun, &connection.namespace, OBJECT_NAME);
    let result = request.send(connection.api::<Pod>().create(&params, &pod)).await;
    match result {
        Ok(admitted) => DryRun {
            finding: Finding::ok(ADMISSION_CHECK, "a session's Pod is admitted"),
            quota_error: None,
            mutation_findings: check_admitted_pod(&pod.spec.unwrap_or_default(), &admitted.spec.unwrap_or_default()),
        },
        Err(error) if error.kind() == ErrorKind::QuotaExceeded => DryRun {
            finding: Finding::ok(ADMISSION_CHECK, "a session's Pod is admitted, except by the quota"),
            quota_error: Some(error.detail()),
            mutation_findings: Vec::new(),
        },
        Err(error) => {
            let detail = error.detail();
            let default_fix = "change spec.podTemplate, or the admission rule that the message names";
            let fix = find_admission_fix(&detail).unwrap_or(default_fix);
            Finding::failed(ADMISSION_CHECK, detail, fix).into()
        }
    }
}
